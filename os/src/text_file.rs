//! Reading a text file that a person has saved.

use std::io;
use std::path::Path;

#[derive(Debug, thiserror::Error)]
#[error("line {line} is neither UTF-8 nor UTF-16; save the file as UTF-8")]
pub struct NotText {
    pub line: usize,
}

/// The file's text, as [`decode_text`] gives it.
pub fn read_text(path: &Path) -> io::Result<String> {
    decode_text(&std::fs::read(path)?)
        .map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause))
}

/// Decodes UTF-8, or what a byte-order mark says that it is, and makes every line end `\n`.
pub fn decode_text(bytes: &[u8]) -> Result<String, NotText> {
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    if is_damaged {
        let sound = text
            .split(char::REPLACEMENT_CHARACTER)
            .next()
            .unwrap_or_default();
        return Err(NotText {
            line: sound.split('\n').count(),
        });
    }
    Ok(text
        .trim_start_matches('\u{feff}')
        .replace("\r\n", "\n")
        .replace('\r', "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_gives_the_same_text_and_a_damaged_file_names_its_line() {
        let (clean, marked) = ("name: é\nx: 1\n", "\u{feff}name: é\r\nx: 1\r\n");
        let utf16 =
            |unit: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(unit).collect::<Vec<_>>();
        for saved in [
            clean.into(),
            marked.into(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
        ] {
            assert_eq!(decode_text(&saved).unwrap(), clean);
        }
        assert_eq!(decode_text(b"a: 1\nb: \xe9").unwrap_err().line, 2);
    }
}
