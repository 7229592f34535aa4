//! The symbols and symbol versions that the loader must find before a program starts.

use std::collections::HashSet;

use bstr::ByteSlice;
use imgverify_engine::{fs::path, layer::program::Symbols};

use super::{Loader, Object};
use crate::{
    container::Container,
    failure::{Halt, Reason, Step},
    problem::Fault,
};

/// The cost, in bytes, of looking for the symbol `name` in this many `tables`.
fn cost_of_lookup(name: &[u8], tables: usize) -> usize {
    tables * (1 + name.len() / 64)
}

impl Container<'_> {
    /// glibc refuses a library that has symbol versions, but not the one that `object` requires.
    pub(crate) fn check_versions(&mut self, loader: &Loader, object: &Object) -> Result<(), Halt> {
        for (name, version) in &object.elf.versions_needed {
            let Some(library) = loader.names.get(name).map(|index| &loader.objects[*index]) else {
                continue;
            };
            let defined = &library.elf.versions_defined;
            self.budget.charge(defined.len() * (1 + version.len() / 64))?;
            if defined.is_empty() || defined.contains(version) {
                continue;
            }
            self.step(Step::Library(name.clone()));
            let found = path::rooted(&library.path);
            let symptom = format!(
                "{}: version `{}' not found (required by {})",
                found.as_bstr(),
                version.as_bstr(),
                object.path.as_bstr()
            );
            let problem =
                Fault::NoVersion { library: name.clone(), version: version.clone() }.at(&found);
            return Err(self.fail(Reason::Version.of(&found), problem.printing(symptom)));
        }
        Ok(())
    }

    /// musl resolves every symbol at start. glibc leaves functions to their first call, unless told not to.
    pub(crate) fn check_symbols(&mut self, loader: &Loader) -> Result<(), Halt> {
        let tables: Option<Vec<&Symbols>> =
            loader.objects.iter().map(|object| object.elf.symbols.as_deref()).collect();
        // An object whose table is not at hand may define anything.
        let Some(tables) = tables else { return Ok(()) };
        let bind_now = self.process.environment.listed("LD_BIND_NOW");
        let with_lazy =
            loader.musl || bind_now.is_some_and(|value| value.is_empty() == Some(false));
        let mut looked_up = HashSet::new();
        for (index, table) in tables.iter().enumerate() {
            for name in table.required(with_lazy) {
                self.budget.spend_bytes(4);
                if !looked_up.insert(name) {
                    continue;
                }
                match tables.iter().position(|table| table.defines(name)) {
                    Some(searched)
                        if self.budget.spend_bytes(cost_of_lookup(name, searched + 1)) => {}
                    Some(_) => return Ok(()),
                    None => return Err(self.symbol_missing(loader, index, name)),
                }
            }
        }
        let Some((program, libraries)) = tables.split_first() else { return Ok(()) };
        for name in program.copied() {
            if self.budget.spend_bytes(cost_of_lookup(name, libraries.len()))
                && !libraries.iter().any(|table| table.defines(name))
            {
                return Err(self.symbol_missing(loader, 0, name));
            }
        }
        Ok(())
    }

    fn symbol_missing(&mut self, loader: &Loader, index: usize, name: &[u8]) -> Halt {
        self.retrace(loader, index, None);
        let object = &loader.objects[index];
        let (real, name) = (path::rooted(&object.path), name.as_bstr());
        let shown = path::show(&real);
        let is_glibc_on_musl =
            loader.musl && object.elf.needed.iter().any(|needed| needed == b"libc.so.6");
        let symptom = if loader.musl {
            format!("Error relocating {shown}: {name}: symbol not found")
        } else {
            format!("symbol lookup error: {shown}: undefined symbol: {name}")
        };
        let problem = Fault::NoSymbol { name: name.to_vec(), is_glibc_on_musl }.at(&real);
        self.fail(Reason::Symbol.of(name), problem.printing(symptom))
    }
}
