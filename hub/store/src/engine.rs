//! SQLite or PostgreSQL: connecting, migrating, and beginning a transaction. Either way, one writer goes at a time.

use std::fmt;
use std::fs::{File, OpenOptions};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use parking_lot::Mutex;
use postern_os::random::new_id;
use postern_talos::yaml::nearest;
use sqlx::any::{AnyConnectOptions, AnyPoolOptions};
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::postgres::PgConnectOptions;
use sqlx::{Any, AnyPool, AssertSqlSafe, ConnectOptions, Connection, SqlStr, Transaction, raw_sql};
use url::Url;

pub const NEWER: &str = "a newer Postern wrote it; upgrade this one";
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The kernel has the pages anyway. By default each connection's cache would grow to 2 MB.
pub const SMALL_CACHE: &str = "PRAGMA cache_size = -128";
/// Room for the pages that a batch of writes changes, so that none is written twice.
const WRITER_CACHE: &str = "PRAGMA cache_size = -2000";
const URL_OPTIONS: &str =
    "sslmode sslrootcert sslcert sslkey host hostaddr port dbname user password options";
/// A hub that freezes with the write lock normally loses its connections to another. The timeout is for when there is none.
const POSTGRES_SETUP: &str =
    "SET idle_in_transaction_session_timeout = '30s'; SET client_min_messages = warning";

/// A PostgreSQL database. It is shown without its password.
#[derive(Clone)]
pub struct Database(Url);

#[derive(Clone, Debug)]
pub enum Location {
    File(PathBuf),
    Postgres(Database),
}

/// The state or the flow log. They have a file each in SQLite, and share a database in PostgreSQL.
pub struct Schema {
    /// A released one is never edited: sqlx keeps its checksum.
    pub migrations: &'static [&'static str],
    /// What a backup or a move takes. Each table comes after those that it refers to.
    pub copied_tables: &'static [&'static str],
    pub sqlite_setup: &'static str,
    pub sqlite_readers_cache: &'static str,
    pub postgres_history: &'static str,
    /// Begins a transaction and takes the write lock. Each later statement then sees every earlier writer's work.
    pub postgres_write: &'static str,
}

pub struct Engine {
    pub location: Location,
    schema: &'static Schema,
    options: AnyConnectOptions,
    pools: Mutex<Pools>,
}

struct Pools {
    writer: AnyPool,
    readers: AnyPool,
}

impl Database {
    /// The error never quotes `url`.
    pub fn parse(url: &str) -> anyhow::Result<Self> {
        let url = Url::parse(url.trim())
            .ok()
            .filter(|url| ["postgres", "postgresql"].contains(&url.scheme()));
        let mut url = url.context(
            "--database-url must be like postgres://USER:PASSWORD@HOST/DATABASE, with odd characters percent-encoded",
        )?;
        for (option, value) in url.query_pairs() {
            // The driver would pass over a misspelt `sslmode`, and then trust any server.
            let known: Vec<_> = URL_OPTIONS.split(' ').collect();
            ensure!(
                known.contains(&&*option),
                "--database-url has an unknown option; {}",
                nearest(&option, &known)
            );
            if ["sslrootcert", "sslcert", "sslkey"].contains(&&*option) {
                File::open(&*value).with_context(|| {
                    format!("cannot read {value:?}, the {option} of --database-url")
                })?;
            }
        }
        let options = PgConnectOptions::from_url(&url)
            .context("--database-url has an option that is not valid")?;
        // The driver's default takes any certificate, or none.
        let has = |wanted: &str| url.query_pairs().any(|(option, _)| option == wanted);
        if (!is_local(&options) || has("hostaddr")) && !has("sslmode") {
            url.query_pairs_mut().append_pair("sslmode", "verify-full");
        }
        Ok(Self(url))
    }

    /// The same database, for one process of the hub at `address`. Its connections carry a name, by which other hubs can
    /// end them. The name is new for each process, so that a successor at the same address keeps its own connections.
    pub fn for_hub(&self, address: SocketAddr) -> Self {
        let mut url = self.0.clone();
        url.query_pairs_mut().append_pair(
            "application_name",
            &format!("postern {} {address}", new_id()),
        );
        Self(url)
    }

    pub(super) fn options(&self) -> sqlx::Result<PgConnectOptions> {
        PgConnectOptions::from_url(&self.0)
    }
}

impl fmt::Debug for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "postgres://{}{}",
            self.0.host_str().unwrap_or_default(),
            self.0.path()
        )
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Postgres(database) => write!(f, "{database:?}"),
        }
    }
}

impl Engine {
    pub async fn open(location: Location, schema: &'static Schema) -> anyhow::Result<Self> {
        let name = format!("cannot open the store {location}");
        let open = async {
            sqlx::any::install_default_drivers();
            let url = match &location {
                Location::File(path) => sqlite_url(path)?,
                Location::Postgres(database) => database.0.clone(),
            };
            let options = AnyConnectOptions::from_url(&url)?.disable_statement_logging();
            let engine = Self {
                pools: pools(&location, schema, &options).into(),
                location,
                schema,
                options,
            };
            engine.migrate().await.map(|()| engine)
        };
        open.await.context(name)
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.location, Location::Postgres(_))
    }

    /// One consistent view.
    pub async fn read(&self) -> sqlx::Result<Transaction<'static, Any>> {
        let begin = if self.is_shared() {
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
        } else {
            "BEGIN"
        };
        self.readers().begin_with(begin).await
    }

    /// Waits for every other writer, so that a check and the write that rests on it cannot be parted.
    pub async fn write(&self) -> sqlx::Result<Transaction<'static, Any>> {
        self.writer()
            .begin_with(if self.is_shared() {
                self.schema.postgres_write
            } else {
                "BEGIN"
            })
            .await
    }

    /// For a single statement.
    pub fn readers(&self) -> AnyPool {
        self.pools.lock().readers.clone()
    }

    /// For a statement that cannot run in a transaction.
    pub fn writer(&self) -> AnyPool {
        self.pools.lock().writer.clone()
    }

    /// Gives up the connections that there are, since one to a server that has vanished may never fail.
    pub fn reconnect(&self) {
        *self.pools.lock() = pools(&self.location, self.schema, &self.options);
    }

    /// In SQLite, leaves all that was committed in the one file.
    pub async fn close(&self) {
        self.readers().close().await;
        self.writer().close().await;
    }

    async fn migrate(&self) -> anyhow::Result<()> {
        let migrations = (1..).zip(self.schema.migrations).map(|(version, sql)| {
            Migration::new(
                version,
                "".into(),
                MigrationType::Simple,
                SqlStr::from_static(sql),
                false,
            )
        });
        let mut migrator = Migrator::with_migrations(migrations.collect());
        if self.is_shared() {
            migrator.dangerous_set_table_name(self.schema.postgres_history);
        }
        // First without a pool, which would try for long and then hide the cause.
        let connect = async {
            let mut connection = self.options.connect().await?;
            let setup = if self.is_shared() {
                POSTGRES_SETUP
            } else {
                self.schema.sqlite_setup
            };
            raw_sql(setup)
                .execute(&mut connection)
                .await
                .map(|_| connection)
        };
        let connection = tokio::time::timeout(CONNECT_TIMEOUT, connect)
            .await
            .context("it does not answer")?;
        let in_brief = |cause: sqlx::Error| {
            cause
                .as_database_error()
                .map_or(cause.to_string(), |it| it.message().into())
        };
        connection
            .map_err(|cause| anyhow!(in_brief(cause)))?
            .close()
            .await?;
        let outcome = migrator.run(&self.writer()).await;
        if outcome.is_err() {
            self.close().await;
        }
        outcome.map_err(|cause| match cause {
            MigrateError::VersionMissing(_) => anyhow!(NEWER),
            other => anyhow!("{other}"),
        })
    }
}

fn is_local(options: &PgConnectOptions) -> bool {
    let host = options.get_host().trim_matches(['[', ']']);
    let is_loopback = host == "localhost"
        || host
            .parse::<IpAddr>()
            .is_ok_and(|address| address.is_loopback());
    is_loopback || host.starts_with('/') || options.get_socket().is_some()
}

fn pools(location: &Location, schema: &'static Schema, options: &AnyConnectOptions) -> Pools {
    let pool = |size: u32, setup: Vec<&'static str>| {
        // A file cannot hang up, and the test is a round trip to its thread.
        let options =
            AnyPoolOptions::new().test_before_acquire(matches!(location, Location::Postgres(_)));
        options
            .max_connections(size)
            .after_connect(move |connection, _| {
                let setup = AssertSqlSafe(setup.join("; "));
                Box::pin(async move { raw_sql(setup).execute(connection).await.map(drop) })
            })
    };
    let mut for_reading = options.clone();
    let (writer_setup, reader_setup) = match location {
        Location::Postgres(_) => (vec![POSTGRES_SETUP], vec![POSTGRES_SETUP]),
        Location::File(_) => {
            for_reading.database_url.set_query(Some("mode=ro"));
            (
                vec![schema.sqlite_setup, WRITER_CACHE],
                vec![schema.sqlite_readers_cache],
            )
        }
    };
    Pools {
        writer: pool(1, writer_setup).connect_lazy_with(options.clone()),
        readers: pool(4, reader_setup).connect_lazy_with(for_reading),
    }
}

/// Makes the file, since SQLite gives its other files this one's mode.
fn sqlite_url(path: &Path) -> anyhow::Result<Url> {
    OpenOptions::new()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path)?;
    let file = Url::from_file_path(path.canonicalize()?)
        .map_err(|()| anyhow!("its path is not absolute"))?;
    Ok(Url::parse(&format!("sqlite://{}", file.path()))?)
}

#[cfg(test)]
#[test]
fn a_server_is_verified_unless_it_is_local_or_the_url_says_otherwise() {
    for (rest, mode) in [
        ("db.example.com/a", "VerifyFull"),
        ("10.0.0.5/a", "VerifyFull"),
        ("localhost/a?host=db.example.com", "VerifyFull"),
        ("localhost/a?hostaddr=10.0.0.5", "VerifyFull"),
        ("db.example.com/a?sslmode=disable", "Disable"),
        ("localhost/a", "Prefer"),
        ("127.0.0.1:6432/a", "Prefer"),
        ("[::1]/a", "Prefer"),
        ("/a?host=/run/postgresql", "Prefer"),
    ] {
        let options = Database::parse(&format!("postgres://{rest}"))
            .unwrap()
            .options()
            .unwrap();
        assert_eq!(format!("{:?}", options.get_ssl_mode()), mode, "{rest}");
    }
}
