//! Users, by the hashes of their tokens.

use postern_model::{Timestamp, UserKind, UserRecord};
use postern_os::random::new_id;
use sqlx::{Row as _, query};

use crate::columns::{Columns, Row, from_json, parse, to_json};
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
    /// Saves a user whose name is free. If someone had that name before, the user gets a suffix.
    pub async fn add_user(&mut self, user: &mut UserRecord) -> Result<()> {
        let select = query("SELECT name FROM former_users WHERE name = $1").bind(&user.name);
        user.name_suffix = select
            .fetch_optional(&mut *self.db)
            .await?
            .map(|_| new_id());
        self.save_user(user).await
    }

    /// Of a user who is there already, it changes only the kind and the token.
    pub async fn save_user(&mut self, user: &UserRecord) -> Result<()> {
        let sql = "INSERT INTO users (name, role, cluster, identity, hash, expires_at, name_suffix, created_by, created_at)
                   VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)
                   ON CONFLICT (name) DO UPDATE SET role = excluded.role, cluster = excluded.cluster,
                     identity = excluded.identity, hash = excluded.hash, expires_at = excluded.expires_at";
        let (role, cluster) = match &user.kind {
            UserKind::Token { role, cluster } => (role.to_string(), cluster.as_deref()),
            UserKind::External(_) => (String::new(), None),
        };
        query(sql)
            .bind(&user.name)
            .bind(role)
            .bind(cluster)
            .bind(user.identity().map(to_json).transpose()?)
            .bind(&user.token_hash)
            .bind(user.expires_at.map(|time| time.0))
            .bind(&user.name_suffix)
            .bind(&user.created_by)
            .bind(user.created_at.map(|time| time.0))
            .execute(&mut *self.db)
            .await?;
        self.changes.push(Change::Users);
        Ok(())
    }

    pub async fn note_use(&mut self, name: &str, at: Timestamp) -> Result<()> {
        let sql = "UPDATE users SET last_used_at = $2
                   WHERE name = $1 AND COALESCE(last_used_at, created_at, 0) <= $2";
        query(sql)
            .bind(name)
            .bind(at.0)
            .execute(&mut *self.db)
            .await?;
        Ok(())
    }

    /// The user's sessions go too.
    pub async fn delete_user(&mut self, name: &str) -> Result<()> {
        for sql in [
            "DELETE FROM users WHERE name = $1",
            "INSERT INTO former_users (name) VALUES ($1) ON CONFLICT DO NOTHING",
        ] {
            query(sql).bind(name).execute(&mut *self.db).await?;
        }
        self.changes.push(Change::Users);
        Ok(())
    }
}

fn read(row: &Row) -> Result<UserRecord> {
    let kind = match row.decoded("identity", from_json)? {
        Some(identity) => UserKind::External(identity),
        None => UserKind::Token {
            role: row.required("role", parse)?,
            cluster: row.optional_id("cluster")?,
        },
    };
    Ok(UserRecord {
        name: row.try_get("name")?,
        kind,
        token_hash: row.try_get("hash")?,
        name_suffix: row.try_get("name_suffix")?,
        created_by: row.try_get("created_by")?,
        created_at: row.optional_time("created_at")?,
        expires_at: row.optional_time("expires_at")?,
        last_used_at: row.optional_time("last_used_at")?,
    })
}
