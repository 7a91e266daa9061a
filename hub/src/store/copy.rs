//! Copies every row from one database to another, of either kind.

use std::path::Path;

use futures_util::TryStreamExt;
use sqlx::{AnyConnection, AssertSqlSafe, Row as _, ValueRef, query};

use super::engine::{Engine, Location, Schema};
use super::{Row, STATE, Store};
use crate::error::Result;

const ROWS_AT_ONCE: usize = 100;
/// They tell of the processes that use a database, and would be wrong in any other.
const LEFT_BEHIND: [&str; 2] = ["hubs", "sign_ins"];

impl Store {
    /// Writes a whole and consistent copy to an empty file, while others go on writing. It is SQLite's in any case.
    pub async fn copy_to(&self, path: &Path) -> Result<()> {
        if self.database().is_none() {
            query("VACUUM INTO $1").bind(&*path.to_string_lossy()).execute(&self.0.engine.readers()).await?;
            return Ok(());
        }
        let file = Engine::open(Location::File(path.into()), &STATE).await?;
        let (mut from, mut to) = (self.0.engine.read().await?, file.write().await?);
        copy(&STATE, &mut from, &mut to).await?;
        to.commit().await?;
        // Unlike a checkpoint at the close, this says if it fails.
        query("PRAGMA journal_mode = DELETE").execute(&file.writer()).await?;
        file.close().await;
        Ok(())
    }
}

/// In the order of their making, in which each comes after those that it refers to.
pub(super) fn tables(schema: &Schema) -> impl DoubleEndedIterator<Item = &'static str> {
    let lines = schema.migrations.iter().flat_map(|script| script.lines());
    lines.filter_map(|line| line.strip_prefix("CREATE TABLE ")?.split(' ').next())
}

/// What `to` had in these tables is deleted.
pub(super) async fn copy(schema: &Schema, from: &mut AnyConnection, to: &mut AnyConnection) -> Result<()> {
    let tables = || tables(schema).filter(|table| !LEFT_BEHIND.contains(table));
    for table in tables().rev() {
        query(AssertSqlSafe(format!("DELETE FROM {table}"))).execute(&mut *to).await?;
    }
    for table in tables().collect::<Vec<_>>() {
        let (mut rows, mut batch) =
            (query(AssertSqlSafe(format!("SELECT * FROM {table}"))).fetch(&mut *from), Vec::new());
        while let Some(row) = rows.try_next().await? {
            batch.push(row);
            if batch.len() == ROWS_AT_ONCE {
                insert(to, table, &std::mem::take(&mut batch)).await?;
            }
        }
        if !batch.is_empty() {
            insert(to, table, &batch).await?;
        }
    }
    Ok(())
}

async fn insert(to: &mut AnyConnection, table: &str, rows: &[Row]) -> Result<()> {
    let (mut cells, mut tuples) = (Vec::new(), Vec::new());
    for row in rows {
        let mut tuple = Vec::new();
        for column in 0..row.len() {
            // A null from SQLite has no type, and PostgreSQL takes no parameter without the right one.
            if row.try_get_raw(column)?.is_null() {
                tuple.push("NULL".into());
            } else {
                cells.push((row, column));
                tuple.push(format!("${}", cells.len()));
            }
        }
        tuples.push(format!("({})", tuple.join(", ")));
    }
    let mut insert =
        query(AssertSqlSafe(format!("INSERT INTO {table} VALUES {}", tuples.join(", ")))).persistent(false);
    for (row, column) in cells {
        insert = match (row.try_get::<i64, _>(column), row.try_get::<&str, _>(column)) {
            (Ok(number), _) => insert.bind(number),
            (_, Ok(text)) => insert.bind(text),
            _ => insert.bind(row.try_get::<Vec<u8>, _>(column)?),
        };
    }
    insert.execute(to).await?;
    Ok(())
}
