// SPDX-License-Identifier: GPL-2.0

//! The number of the current CPU, for choosing among per-CPU data.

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
