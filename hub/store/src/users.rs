//! Users, by the hashes of their tokens.

use postern_model::UserRecord;
use sqlx::{Row as _, query};

use crate::columns::{Columns, Row, parse};
use crate::{Change, ReadTx, Result, WriteTx};

impl ReadTx {
    pub async fn users(&mut self) -> Result<Vec<UserRecord>> {
        query("SELECT * FROM users ORDER BY name")
            .fetch_all(&mut *self.db)
            .await?
            .iter()
            .map(read)
            .collect()
    }

    pub async fn user(&mut self, name: &str) -> Result<Option<UserRecord>> {
        self.one_user("SELECT * FROM users WHERE name = $1", name)
            .await
    }

    pub async fn user_with_token(&mut self, hash: &str) -> Result<Option<UserRecord>> {
        self.one_user("SELECT * FROM users WHERE hash = $1", hash)
            .await
    }

    async fn one_user(&mut self, sql: &'static str, value: &str) -> Result<Option<UserRecord>> {
        query(sql)
            .bind(value)
            .fetch_optional(&mut *self.db)
            .await?
            .as_ref()
            .map(read)
            .transpose()
    }
}

impl WriteTx {
    pub async fn save_user(&mut self, user: &UserRecord) -> Result<()> {
        let sql = "INSERT INTO users (name, role, hash) VALUES ($1, $2, $3)
                   ON CONFLICT (name) DO UPDATE SET role = excluded.role, hash = excluded.hash";
        query(sql)
            .bind(&user.name)
            .bind(user.role.to_string())
            .bind(&user.token_hash)
            .execute(&mut *self.db)
            .await?;
        self.changes.push(Change::Users);
        Ok(())
    }

    pub async fn delete_user(&mut self, name: &str) -> Result<()> {
        query("DELETE FROM users WHERE name = $1")
            .bind(name)
            .execute(&mut *self.db)
            .await?;
        self.changes.push(Change::Users);
        Ok(())
    }
}

fn read(row: &Row) -> Result<UserRecord> {
    Ok(UserRecord {
        name: row.try_get("name")?,
        role: row.required("role", parse)?,
        token_hash: row.try_get("hash")?,
    })
}
