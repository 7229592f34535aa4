//! What an ELF file needs of the machine, besides its architecture.

use imgverify_engine::layer::program::Elf;

use crate::{
    container::Container,
    failure::{Halt, Reason},
    findings::cpu_level,
    problem::Fault,
};

impl Container<'_> {
    /// glibc refuses a file that is marked for an x86-64 level that the CPU lacks.
    pub(crate) fn check_cpu_level(&self, real: &[u8], elf: &Elf) -> Result<(), Halt> {
        let needed = u32::BITS - elf.x86_levels.leading_zeros();
        let Some(level) = self.machine.cpu_level else { return Ok(()) };
        if needed <= level {
            return Ok(());
        }
        let symptom = format!(
            "CPU ISA level is lower than required, or: CPU does not support {}",
            cpu_level(needed)
        );
        let problem = Fault::CpuLevel { needed, found: level }.at(real).printing(symptom);
        Err(self.fail(Reason::Machine.of(real), problem))
    }

    /// A segment can be mapped only if its address and its offset agree within a page.
    pub(crate) fn check_page_size(&self, real: &[u8], elf: &Elf) -> Result<(), Halt> {
        let page = self.machine.page_size;
        // An emulator maps the segments itself.
        if elf.largest_page >= page || !self.machine.runs(elf.target) {
            return Ok(());
        }
        let problem = Fault::PageSize { page, largest: elf.largest_page }
            .at(real)
            .printing("SIGSEGV at once, or: ELF load command address/offset not page-aligned");
        Err(self.fail(Reason::Machine.of(real), problem))
    }
}
