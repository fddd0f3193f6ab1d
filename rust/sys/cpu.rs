// SPDX-License-Identifier: GPL-2.0

//! The current CPU and task, for hot paths.
//!
//! On x86-64 each is a single load. A call into C would also make the caller save its registers.

/// `raw_smp_processor_id()`. The caller may be on another CPU by the time it uses the result.
#[cfg(not(all(CONFIG_X86_64, CONFIG_SMP)))]
#[inline]
pub(crate) fn current_hint() -> usize {
    kernel::cpu::CpuId::current().as_u32() as usize
}

/// `raw_smp_processor_id()`. The caller may be on another CPU by the time it uses the result.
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

/// `current`, which stays valid while the caller runs.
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
