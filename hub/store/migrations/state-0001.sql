-- Plain SQL that SQLite and PostgreSQL both take. Times are Unix seconds, and keys and hashes are hexadecimal.

CREATE TABLE settings (
    name  TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

CREATE TABLE clusters (
    name       TEXT PRIMARY KEY,
    -- Random, and new at each apply.
    revision   TEXT NOT NULL,
    -- The file as it was applied, and what it meant then, as JSON. Only the second is read back, so a later
    -- release that is stricter about files still opens every cluster. Both are sealed: a patch may hold a password.
    file       TEXT NOT NULL,
    spec       TEXT NOT NULL,
    -- Both are set with the first Talos pool, and kept. The secrets are sealed.
    shape      TEXT,
    secrets    TEXT,
    updated_at BIGINT NOT NULL,
    -- How far the hub has got with it, as JSON. It is sealed too, since Talos's refusal of a config may quote it.
    progress   TEXT
);

CREATE TABLE temporary_rules (
    cluster    TEXT NOT NULL REFERENCES clusters (name) ON DELETE CASCADE,
    rule       TEXT NOT NULL,
    expires_at BIGINT NOT NULL,
    PRIMARY KEY (cluster, rule)
);

CREATE TABLE nodes (
    id             TEXT PRIMARY KEY,
    name           TEXT NOT NULL,
    cluster        TEXT NOT NULL REFERENCES clusters (name),
    pool           TEXT NOT NULL,
    role           TEXT NOT NULL,
    state          TEXT NOT NULL,
    reason         TEXT NOT NULL,
    -- Null for a stock WireGuard peer.
    enrolment_key  TEXT UNIQUE,
    address        TEXT,
    -- The binding of an instance to one key.
    instance_id    TEXT UNIQUE,
    instance       TEXT,
    generation     BIGINT NOT NULL,
    wireguard_key  TEXT UNIQUE,
    tunnel_address TEXT UNIQUE,
    hostname       TEXT,
    agent_version  TEXT,
    alert          TEXT,
    created_at     BIGINT NOT NULL,
    -- The join token that it came by.
    token_id       TEXT,
    -- What it has been given, and the change that it is in, as JSON.
    progress       TEXT NOT NULL,
    UNIQUE (cluster, name)
);
CREATE INDEX nodes_by_state ON nodes (cluster, state);
CREATE INDEX nodes_by_address ON nodes (address);
CREATE INDEX nodes_by_role ON nodes (cluster, role);

-- Instance ids and enrolment keys that must wait for an operator if they enrol again, and the ids that they had.
CREATE TABLE forgotten (
    identity TEXT PRIMARY KEY
);

CREATE TABLE tokens (
    id         TEXT PRIMARY KEY,
    hash       TEXT NOT NULL UNIQUE,
    -- Both null for a gateway's.
    cluster    TEXT REFERENCES clusters (name) ON DELETE CASCADE,
    pool       TEXT,
    uses       BIGINT NOT NULL,
    used       BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    revoked_at BIGINT,
    -- The name of the one node that it is for.
    node       TEXT
);

CREATE TABLE gateways (
    id            TEXT PRIMARY KEY,
    hash          TEXT NOT NULL UNIQUE,
    wireguard_key TEXT,
    endpoint      TEXT,
    zone          TEXT,
    version       TEXT,
    created_at    BIGINT NOT NULL
);

CREATE TABLE users (
    name TEXT PRIMARY KEY,
    role TEXT NOT NULL,
    hash TEXT NOT NULL UNIQUE
);

CREATE TABLE audit (
    number  BIGINT PRIMARY KEY,
    at      BIGINT NOT NULL,
    actor   TEXT NOT NULL,
    address TEXT,
    action  TEXT NOT NULL,
    subject TEXT NOT NULL,
    detail  TEXT NOT NULL
);
CREATE INDEX audit_by_subject ON audit (subject);

CREATE TABLE refusals (
    address  TEXT NOT NULL,
    reason   TEXT NOT NULL,
    count    BIGINT NOT NULL,
    first_at BIGINT NOT NULL,
    last_at  BIGINT NOT NULL,
    PRIMARY KEY (address, reason)
);

-- When no hub was running.
CREATE TABLE outages (
    began_at BIGINT NOT NULL,
    ended_at BIGINT NOT NULL
);

-- What the hub has made in AWS for a cluster, and each run of OpenTofu. Both are JSON, and neither holds a secret.
CREATE TABLE infra (
    cluster TEXT PRIMARY KEY REFERENCES clusters (name) ON DELETE CASCADE,
    record  TEXT NOT NULL
);

CREATE TABLE infra_runs (
    cluster TEXT NOT NULL REFERENCES clusters (name) ON DELETE CASCADE,
    number  BIGINT NOT NULL,
    record  TEXT NOT NULL,
    PRIMARY KEY (cluster, number)
);

-- What a person should hear of, kept until the webhook has it.
CREATE TABLE alerts (
    id      TEXT PRIMARY KEY,
    -- While an alert has this, no other with the same is raised. Null once the matter is over.
    matter  TEXT UNIQUE,
    at      BIGINT NOT NULL,
    kind    TEXT NOT NULL,
    cluster TEXT,
    message TEXT NOT NULL,
    sent_at BIGINT
);
