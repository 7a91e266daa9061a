-- The hubs that share this store. A store in SQLite has one hub, and no row here.
CREATE TABLE hubs (
    address          TEXT PRIMARY KEY,
    operator_address TEXT NOT NULL,
    version          TEXT NOT NULL,
    -- Random, and new for each term. Null while the hub is stopped, or once another has found it overdue.
    term             TEXT UNIQUE,
    -- In milliseconds, by the database's clock.
    due_at           BIGINT NOT NULL,
    -- The application_name of the process that had the last term.
    client           TEXT
);

-- The console's one-time links and its cookies, by their hashes.
CREATE TABLE sign_ins (
    hash      TEXT PRIMARY KEY,
    kind      TEXT NOT NULL,
    -- Of its user's token, so that none outlives its user.
    user_hash TEXT NOT NULL,
    ends_at   BIGINT NOT NULL
);
