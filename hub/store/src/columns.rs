//! Values to columns and back, and statements for many rows.

use std::str::FromStr;

use anyhow::Context;
use postern_model::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::Row as _;
pub use sqlx::any::AnyRow as Row;

use crate::Result;

const ROWS_AT_ONCE: usize = 64;

/// Reads a row's columns by name. Each method that returns an `Option` is for a column that may be null.
pub trait Columns {
    fn decoded<T>(&self, column: &str, decode: impl FnOnce(&str) -> Option<T>)
    -> Result<Option<T>>;

    fn time(&self, column: &str) -> Result<Timestamp>;

    fn optional_time(&self, column: &str) -> Result<Option<Timestamp>>;

    fn required<T>(&self, column: &str, decode: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        Ok(self
            .decoded(column, decode)?
            .with_context(|| format!("the store lacks a `{column}`"))?)
    }

    fn optional_id<T: for<'a> From<&'a str>>(&self, column: &str) -> Result<Option<T>> {
        self.decoded(column, |text| Some(text.into()))
    }

    fn id<T: for<'a> From<&'a str>>(&self, column: &str) -> Result<T> {
        self.required(column, |text| Some(text.into()))
    }
}

impl Columns for Row {
    fn decoded<T>(
        &self,
        column: &str,
        decode: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some::<&str>(text) = self.try_get(column)? else {
            return Ok(None);
        };
        Ok(Some(decode(text).with_context(|| {
            format!("the store holds a damaged `{column}`")
        })?))
    }

    fn time(&self, column: &str) -> Result<Timestamp> {
        Ok(Timestamp(self.try_get(column)?))
    }

    fn optional_time(&self, column: &str) -> Result<Option<Timestamp>> {
        Ok(self.try_get::<Option<i64>, _>(column)?.map(Timestamp))
    }
}

pub fn parse<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok()
}

pub fn from_hex<T: hex::FromHex>(text: &str) -> Option<T> {
    T::from_hex(text).ok()
}

pub fn from_json<T: DeserializeOwned>(text: &str) -> Option<T> {
    serde_json::from_str(text).ok()
}

pub fn to_json(value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(value).map_err(anyhow::Error::from)?)
}

/// Splits `items` for statements of many rows. Each size is a power of two, so that few statements are ever prepared.
pub fn batches<T>(mut items: &[T]) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let size = 1 << items.len().min(ROWS_AT_ONCE).checked_ilog2()?;
        items.split_off(..size)
    })
}

/// `($1, $2), ($3, $4)` for two rows of two.
pub fn placeholders(rows: usize, width: usize) -> String {
    let row = |row: usize| {
        let cells: Vec<String> = (1..=width)
            .map(|column| format!("${}", row * width + column))
            .collect();
        format!("({})", cells.join(", "))
    };
    (0..rows).map(row).collect::<Vec<_>>().join(", ")
}

/// ` AND column IN (…)`, with `count` parameters from the number `first` on. With none, it matches no row.
pub fn one_of(column: &str, count: usize, first: usize) -> String {
    let parameters: String = (first..first + count).map(|n| format!(", ${n}")).collect();
    format!(" AND {column} IN (NULL{parameters})")
}
