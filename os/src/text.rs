//! How values are written for people.

use std::time::{Duration, UNIX_EPOCH};

use crate::clock::now;

/// `text` with everything escaped that a terminal would act on, or that would reorder or hide what is around it.
pub fn printable(text: &str) -> String {
    let mut printable = String::with_capacity(text.len());
    for c in text.chars() {
        let hidden = matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}');
        if c.is_control() || hidden {
            printable.extend(c.escape_default());
        } else {
            printable.push(c);
        }
    }
    printable
}

/// Text from a node or another program, cut short and made safe to show. `None` if it is empty.
pub fn sanitize(text: &str) -> Option<String> {
    Some(printable(&text.chars().take(500).collect::<String>())).filter(|text| !text.is_empty())
}

/// Unix seconds as RFC 3339.
pub fn time(unix: i64) -> String {
    const END_OF_9999: i64 = 253_402_300_799;
    let time = UNIX_EPOCH + Duration::from_secs(unix.clamp(0, END_OF_9999).unsigned_abs());
    humantime::format_rfc3339_seconds(time).to_string()
}

/// How long ago, in its largest unit.
pub fn age(time: i64) -> String {
    span(now().saturating_sub(time))
}

/// A length of time, in its largest unit.
pub fn span(seconds: i64) -> String {
    let seconds = seconds.max(0);
    let (size, unit) = [(86_400, 'd'), (3600, 'h'), (60, 'm')]
        .into_iter()
        .find(|(size, _)| seconds >= *size)
        .unwrap_or((1, 's'));
    format!("{}{unit}", seconds / size)
}

pub fn size(bytes: u64) -> String {
    let unit = [(30, "GiB"), (20, "MiB"), (10, "KiB")]
        .into_iter()
        .find(|(shift, _)| bytes >> shift > 0);
    unit.map_or(format!("{bytes} B"), |(shift, unit)| {
        format!("{:.1} {unit}", bytes as f64 / (1u64 << shift) as f64)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_line_breaks_become_visible_and_other_text_stays() {
        assert_eq!(
            printable("é \"a\"\x1b[2J\n\u{202e}"),
            r#"é "a"\u{1b}[2J\n\u{202e}"#
        );
    }
}
