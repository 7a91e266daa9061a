//! Checks the secret that holds an edge's database URL, so that a mistake is found before any hub is stopped.

use postern_cloud::Admin;
use secrecy::ExposeSecret;

use crate::failure::{Failure, Outcome};

const DEFAULT_PORT: u16 = 5432;

/// Returns the database's port, the only part of the URL that the module gets. No error quotes the URL or its password.
pub async fn port(account: &dyn Admin, name: &str) -> Outcome<u16> {
    let refusal = |form| {
        Failure::Invalid(format!(
            "--database-secret takes {form}, which holds the database's URL, and never the URL itself"
        ))
    };
    account.check_secret_name(name).map_err(refusal)?;
    let secret = account.secret(name).await?;
    let secret = secret
        .ok_or_else(|| Failure::Invalid(format!("there is no secret {name}, or it is empty")))?;
    port_in(secret.expose_secret()).ok_or_else(|| {
        Failure::Invalid(format!(
            "the first line of {name} must be like postgres://USER:PASSWORD@HOST/DATABASE, \
             with odd characters percent-encoded"
        ))
    })
}

fn port_in(secret: &str) -> Option<u16> {
    let url = secret.lines().next()?.trim();
    let rest = url
        .strip_prefix("postgres://")
        .or(url.strip_prefix("postgresql://"))?;
    let (authority, path) = rest.split_once('/')?;
    // With more than one `@`, psql and the hub would disagree on where the password ends.
    if url.contains(char::is_whitespace)
        || url.contains('#')
        || path.contains('@')
        || rest.matches('@').count() > 1
    {
        return None;
    }
    let host_and_port = authority.rsplit('@').next()?;
    let (host, port) = match host_and_port.split_once(':') {
        Some((host, port)) => (host, port.parse().ok().filter(|port| *port > 0)?),
        None => (host_and_port, DEFAULT_PORT),
    };
    (!host.is_empty()).then_some(port)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_port_is_found_in_a_plain_url_and_in_nothing_else() {
        for (secret, port) in [
            ("postgres://me:1234@db.example.com/postern", Some(5432)),
            (
                "postgresql://me:a%40b@db:6432/postern?sslmode=verify-full\r\n-----BEGIN CERTIFICATE-----",
                Some(6432),
            ),
            (r#"{"username": "me", "password": "postgres://"}"#, None),
            ("postgres://me:12/34@db/postern", None),
            ("postgres://me:a@b@db/postern", None),
            ("postgres://me:a#b@db/postern", None),
            ("postgres://me:a@db:0/postern", None),
            ("postgres:///postern", None),
            ("", None),
        ] {
            assert_eq!(port_in(secret), port, "{secret}");
        }
    }
}
