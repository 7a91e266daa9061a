//! Parses the build information that Go 1.18 and later put into every program, which `go version -m` prints.
//!
//! The section starts with a 32-byte header. Two strings follow, each after its length as a varint: the version of Go,
//! and the module information.

/// The name of the ELF section.
pub const SECTION: &str = ".go.buildinfo";

const MAGIC: &[u8] = b"\xff Go buildinf:";
const HEADER_LEN: usize = 32;
const FLAGS_OFFSET: usize = 15;
/// Set if the strings follow the header. Older versions of Go store pointers to them instead.
const INLINE_STRINGS: u8 = 0x2;
/// The module information has a marker of this length at each end.
const MARKER_LEN: usize = 16;

/// The import path of the program's main package, given the contents of [`SECTION`].
pub fn main_package(section: &[u8]) -> Option<&str> {
    let (header, strings) = section.split_at_checked(HEADER_LEN)?;
    if !header.starts_with(MAGIC) || header[FLAGS_OFFSET] & INLINE_STRINGS == 0 {
        return None;
    }
    let (_go_version, rest) = split_string(strings)?;
    let (marked, _padding) = split_string(rest)?;
    let module_info = marked.get(MARKER_LEN..marked.len().checked_sub(MARKER_LEN)?)?;
    // Each line is a key, a tab and a value.
    let mut entries = str::from_utf8(module_info)
        .ok()?
        .lines()
        .filter_map(|line| line.split_once('\t'));
    entries
        .find(|(key, _)| *key == "path")
        .map(|(_, path)| path)
}

/// Splits off a string that is preceded by its length, as a varint of at most four bytes.
fn split_string(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let mut len = 0;
    for (index, byte) in bytes.iter().take(4).enumerate() {
        len |= usize::from(byte & 0x7f) << (7 * index);
        if byte & 0x80 == 0 {
            return bytes[index + 1..].split_at_checked(len);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_main_package_is_read_from_a_whole_section_and_from_no_prefix_of_it() {
        let module_info = format!(
            "path\texample.com/tool/cmd\n{}",
            "dep\texample.com/library\tv1.0.0\n".repeat(9)
        );
        let len = module_info.len() + 2 * MARKER_LEN;
        let mut section = [MAGIC, &[8, INLINE_STRINGS], &[0; 16], b"\x08go1.26.0"].concat();
        section.extend([len as u8 | 0x80, (len >> 7) as u8]);
        section.extend(
            [
                &[0xf9; MARKER_LEN],
                module_info.as_bytes(),
                &[0xf9; MARKER_LEN],
            ]
            .concat(),
        );

        assert_eq!(main_package(&section), Some("example.com/tool/cmd"));
        assert!((0..section.len()).all(|end| main_package(&section[..end]).is_none()));
        section[FLAGS_OFFSET] = 0;
        assert_eq!(main_package(&section), None);
    }
}
