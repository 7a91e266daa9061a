//! Reads a Linux program's architecture and linkage from its ELF headers.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use elf::dynamic::DynamicTable;
use elf::endian::AnyEndian;
use elf::{ElfBytes, abi};

use crate::{Error, go_build_info};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arch {
    Amd64,
    Arm64,
}

pub struct Binary {
    pub bytes: Vec<u8>,
    pub arch: Arch,
    /// Whether the program runs without a dynamic loader and without shared libraries.
    pub is_static: bool,
}

impl Binary {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let invalid = |why: &dyn fmt::Display| Error::Invalid(format!("{}: {why}", path.display()));
        let bytes = std::fs::read(path).map_err(|cause| invalid(&cause))?;
        let not_a_program = || invalid(&"it is not a whole Linux program");
        let elf = ElfBytes::<AnyEndian>::minimal_parse(&bytes).map_err(|_| not_a_program())?;
        let arch = match elf.ehdr.e_machine {
            abi::EM_X86_64 => Arch::Amd64,
            abi::EM_AARCH64 => Arch::Arm64,
            _ => return Err(invalid(&"it is neither for amd64 nor for arm64")),
        };
        let segments = elf
            .segments()
            .filter(|_| elf.ehdr.e_entry != 0)
            .ok_or_else(not_a_program)?;
        let mut is_static = true;
        // Read the segments, as the kernel does. Some packaging tools damage the section table.
        for segment in segments {
            let data = elf.segment_data(&segment).map_err(|_| not_a_program())?;
            let mut dynamic =
                DynamicTable::new(elf.ehdr.endianness, elf.ehdr.class, data).into_iter();
            let needs_library = segment.p_type == abi::PT_DYNAMIC
                && dynamic.any(|entry| entry.d_tag == abi::DT_NEEDED);
            is_static &= segment.p_type != abi::PT_INTERP && !needs_library;
        }
        Ok(Self {
            arch,
            is_static,
            bytes,
        })
    }

    /// The import path of the main package, if this is a Go program.
    pub fn go_package(&self) -> Option<&str> {
        let elf = ElfBytes::<AnyEndian>::minimal_parse(&self.bytes).ok()?;
        let section = elf.section_header_by_name(go_build_info::SECTION).ok()??;
        let (data, _compression) = elf.section_data(&section).ok()?;
        go_build_info::main_package(data)
    }
}

impl FromStr for Arch {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "amd64" | "x86_64" => Ok(Self::Amd64),
            "arm64" | "aarch64" => Ok(Self::Arm64),
            _ => Err("give amd64 or arm64"),
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["amd64", "arm64"][*self as usize])
    }
}
