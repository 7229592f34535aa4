//! What an ELF file needs of the machine, besides its architecture.

use imgverify_engine::{Code, fs::path, layer::program::Elf, report::Draft};

use crate::{
    container::Container,
    failure::{Halt, Reason},
};

impl Container<'_> {
    /// glibc refuses a file that is marked for an x86-64 level that the CPU lacks.
    pub(crate) fn check_cpu_level(&self, real: &[u8], elf: &Elf) -> Result<(), Halt> {
        let needed = u32::BITS - elf.x86_levels.leading_zeros();
        let Some(level) = self.machine.cpu_level else { return Ok(()) };
        if needed <= level {
            return Ok(());
        }
        let name = |level| if level == 1 { "x86-64".into() } else { format!("x86-64-v{level}") };
        let draft = Draft::new(
            Code::CpuUnsupported,
            format!("{} needs an {} CPU", path::show(real), name(needed)),
        )
        .path(real)
        .expected(name(needed))
        .found(name(level))
        .symptom(format!(
            "CPU ISA level is lower than required, or: CPU does not support {}",
            name(needed)
        ))
        .fix("use an image for a lower level, or give the virtual machine the host's CPU model");
        Err(self.fail(Reason::Machine.of(real), draft, "CPU too old"))
    }

    /// A segment can be mapped only if its address and its offset agree within a page.
    pub(crate) fn check_page_size(&self, real: &[u8], elf: &Elf) -> Result<(), Halt> {
        let page = self.machine.page_size;
        // An emulator maps the segments itself.
        if elf.largest_page >= page || !self.machine.runs(elf.target) {
            return Ok(());
        }
        let message = format!("{} is not aligned for pages of {page} bytes", path::show(real));
        let draft = Draft::new(Code::EntrypointFormat, message)
            .path(real)
            .cause(format!("its segments allow pages of at most {} bytes", elf.largest_page))
            .symptom("SIGSEGV at once, or: ELF load command address/offset not page-aligned")
            .fix("link it with -z max-page-size=65536, or use a kernel with smaller pages");
        Err(self.fail(Reason::Machine.of(real), draft, "misaligned"))
    }
}
