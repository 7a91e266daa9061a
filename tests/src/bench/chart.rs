//! The manual's bar chart of Postern beside wireguard-go.

use std::path::Path;

use super::routes::{GO, POSTERN};

const LEFT: f64 = 170.0;
const LONGEST_BAR: f64 = 360.0;
const ROW: usize = 56;
/// Both can be read on a light page and on a dark one.
const COLOURS: [&str; 2] = ["#2a78d6", "#8b949e"];

/// Each row is a title, and the Gbit/s of Postern and of wireguard-go.
pub fn save(rows: &[(&str, [f64; 2])], file: &Path) {
    let scale = LONGEST_BAR
        / rows
            .iter()
            .flat_map(|(_, speeds)| *speeds)
            .fold(0.0, f64::max);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 720 {}' font-family='sans-serif' font-size='14' fill='#768390'>\n\
         <title>TCP through the tunnel on a cloud's links, in Gbit/s</title>\n",
        rows.len() * ROW
    );
    for (row, (title, speeds)) in rows.iter().enumerate() {
        svg += &format!("<text y='{}'>{title}</text>\n", row * ROW + 30);
        for (side, name) in [POSTERN, GO].into_iter().enumerate() {
            let (top, speed, colour) = (row * ROW + 6 + side * 20, speeds[side], COLOURS[side]);
            let width = speed * scale;
            svg += &format!(
                "<rect x='{LEFT}' y='{top}' width='{width:.0}' height='18' fill='{colour}'/>"
            );
            svg += &format!(
                "<text x='{:.0}' y='{}'>{name}, {speed:.2} Gbit/s</text>\n",
                LEFT + width + 8.0,
                top + 14
            );
        }
    }
    std::fs::write(file, svg + "</svg>\n").unwrap();
}
