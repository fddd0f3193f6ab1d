// SPDX-License-Identifier: GPL-2.0

//! The current CPU and its task, for hot paths.

/// `raw_smp_processor_id()`. The caller may be on another CPU by the time it uses the result.
#[cfg(not(all(CONFIG_X86_64, CONFIG_SMP)))]
#[inline]
pub(crate) fn current_hint() -> usize {
    kernel::cpu::CpuId::current().as_u32() as usize
}

/// The same, as its one instruction: a call out to C also makes the caller save its registers.
#[cfg(all(CONFIG_X86_64, CONFIG_SMP))]
#[inline]
pub(crate) fn current_hint() -> usize {
    let cpu;
    // SAFETY: It reads this CPU's copy of a per-CPU variable that the kernel exports. A
    // write to the register's low half clears the rest.
    unsafe {
        core::arch::asm!(
            "mov {cpu:e}, dword ptr gs:[rip + {variable}]",
            cpu = out(reg) cpu,
            variable = sym crate::bindings::cpu_number,
            options(nostack, readonly, preserves_flags),
        );
    }
    cpu
}

/// `current`, which stays valid while the caller runs.
#[cfg(not(all(CONFIG_X86_64, CONFIG_SMP)))]
#[inline]
pub(crate) fn current_task() -> *mut crate::bindings::task_struct {
    kernel::task::Task::current_raw()
}

/// The same, as its one instruction.
#[cfg(all(CONFIG_X86_64, CONFIG_SMP))]
#[inline]
pub(crate) fn current_task() -> *mut crate::bindings::task_struct {
    let task;
    // SAFETY: It reads this CPU's copy of a per-CPU variable that the kernel exports.
    unsafe {
        core::arch::asm!(
            "mov {task}, qword ptr gs:[rip + {variable}]",
            task = out(reg) task,
            variable = sym crate::bindings::current_task,
            options(nostack, readonly, preserves_flags),
        );
    }
    task
}
