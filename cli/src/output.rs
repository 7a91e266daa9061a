//! Prints results to standard output and notes to standard error. Control characters in untrusted text are escaped.

use std::io::{self, IsTerminal, Write};

use comfy_table::presets::NOTHING;
use comfy_table::{ContentArrangement, Table};
pub use postern_os::text::age;
use postern_os::text::printable;
use serde::Serialize;

use crate::Global;
use crate::failure::{Failure, Outcome};

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// A column's heading, and its cell for an item.
pub type Column<T> = (&'static str, fn(&T) -> String);

impl Global {
    /// Prints `value` with `-o json`, and otherwise the result of `text`.
    pub fn show(
        &self,
        value: &(impl Serialize + ?Sized),
        text: impl FnOnce() -> String,
    ) -> Outcome {
        match self.output {
            Format::Json => print(&format!(
                "{}\n",
                serde_json::to_string_pretty(value).map_err(anyhow::Error::from)?
            )),
            Format::Text => print(&text()),
        }
    }

    /// Prints `items` as a table or as JSON. In place of an empty table, prints the hint `if_empty`.
    pub fn list<T: Serialize>(
        &self,
        items: &[T],
        columns: &[Column<T>],
        if_empty: &str,
    ) -> Outcome {
        if items.is_empty() && self.output == Format::Text {
            note(if_empty);
            return Ok(());
        }
        self.show(items, || table(items, columns))
    }

    pub fn confirm(&self, what: &str) -> Outcome {
        if self.yes {
            return Ok(());
        }
        if !io::stdin().is_terminal() {
            return Err(Failure::Invalid(format!(
                "this would {what}; pass --yes to do it"
            )));
        }
        eprint!("This will {}. Go on? [y/N] ", printable(what));
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err(Failure::Failed("nothing was changed".into())),
        }
    }
}

/// Prints `text` without escaping. It must be a file's contents, or already escaped.
pub fn print(text: &str) -> Outcome {
    let mut out = io::stdout().lock();
    Ok(out.write_all(text.as_bytes()).and_then(|()| out.flush())?)
}

/// Call this before a secret is printed. If standard output is a file, it makes that readable by its owner alone.
pub fn make_private() -> Outcome {
    #[cfg(unix)]
    {
        use std::os::fd::AsFd;
        use std::os::unix::fs::PermissionsExt;

        let out = std::fs::File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let metadata = out.metadata()?;
        if metadata.is_file() && metadata.permissions().mode() & 0o077 != 0 {
            let refused = |cause| {
                Failure::Failed(format!(
                    "cannot keep other users from reading the output: {cause}; write to a file of your own"
                ))
            };
            out.set_permissions(std::fs::Permissions::from_mode(0o600))
                .map_err(refused)?;
        }
    }
    Ok(())
}

pub fn note(text: &str) {
    eprintln!("{}", printable(text));
}

pub fn lines(lines: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    lines
        .into_iter()
        .map(|line| printable(line.as_ref()) + "\n")
        .collect()
}

pub fn table<T>(items: &[T], columns: &[Column<T>]) -> String {
    let headings = columns
        .iter()
        .map(|(heading, _)| heading.to_string())
        .collect();
    let rows = items
        .iter()
        .map(|item| columns.iter().map(|(_, cell)| cell(item)).collect());
    aligned([headings].into_iter().chain(rows))
}

/// Formats one field on each line, with its name and its value. Fields with no value are left out.
pub fn fields<const N: usize>(fields: [(&str, Option<String>); N]) -> String {
    aligned(
        fields
            .into_iter()
            .filter_map(|(name, value)| Some(vec![name.to_owned(), value?])),
    )
}

/// Aligns the columns. In a terminal, cells wrap to fit its width. In a file or a pipe, each row is one line.
fn aligned(rows: impl Iterator<Item = Vec<String>>) -> String {
    let rows: Vec<Vec<String>> = rows
        .map(|row| row.iter().map(|cell| printable(cell)).collect())
        .collect();
    let max_width = terminal_size::terminal_size_of(io::stdout()).map(|(width, _)| width.0);
    if let Some(text) = padded(&rows, max_width.map_or(usize::MAX, usize::from)) {
        return text;
    }
    let mut table = Table::new();
    table.load_style(NOTHING).add_rows(rows);
    table
        .column_iter_mut()
        .for_each(|column| _ = column.set_padding((0, 2)));
    if let Some(max_width) = max_width {
        table
            .set_content_arrangement(ContentArrangement::Dynamic)
            .set_width(max_width);
    }
    table.trim_fmt() + "\n"
}

/// A fast path of [`aligned`] for large tables. Returns `None` unless all cells are ASCII and no cell needs to wrap.
fn padded(rows: &[Vec<String>], max_width: usize) -> Option<String> {
    let width = |column: usize| {
        rows.iter()
            .map(|row| row[column].len() + 2)
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<usize> = (0..rows.first()?.len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let line: String = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width - cell.len()))
            .collect();
        line.trim_end().to_owned() + "\n"
    };
    let fits = widths.iter().sum::<usize>() <= max_width
        && rows.iter().flatten().all(|cell| cell.is_ascii());
    fits.then(|| rows.iter().map(line).collect())
}

pub fn or_dash(value: &Option<impl ToString>) -> String {
    value.as_ref().map_or("-".into(), ToString::to_string)
}

pub fn yes_no(value: bool) -> String {
    if value { "yes" } else { "no" }.into()
}
