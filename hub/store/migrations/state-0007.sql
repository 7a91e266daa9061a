-- A user with no `identity` has a token, and `role` for `cluster` or for all. One with an identity signs in at an
-- issuer, and has only the roles of `role_bindings`.
ALTER TABLE users ADD COLUMN cluster TEXT;
ALTER TABLE users ADD COLUMN identity TEXT;
ALTER TABLE users ADD COLUMN name_suffix TEXT;
ALTER TABLE users ADD COLUMN created_by TEXT;
ALTER TABLE users ADD COLUMN created_at BIGINT;
ALTER TABLE users ADD COLUMN expires_at BIGINT;
ALTER TABLE users ADD COLUMN last_used_at BIGINT;

-- The names that Kubernetes may still have bindings for.
CREATE TABLE former_users (
    name TEXT PRIMARY KEY
);

CREATE TABLE role_bindings (
    id         TEXT PRIMARY KEY,
    role       TEXT NOT NULL,
    cluster    TEXT,
    issuer     TEXT NOT NULL,
    -- One of these two is set.
    group_name TEXT,
    subject    TEXT,
    created_by TEXT NOT NULL,
    created_at BIGINT NOT NULL
);

CREATE TABLE sessions (
    hash          TEXT PRIMARY KEY,
    user_name     TEXT NOT NULL REFERENCES users (name) ON DELETE CASCADE,
    -- It is sealed. Null if the session cannot be renewed.
    refresh_token TEXT,
    renew_at      BIGINT NOT NULL,
    valid_until   BIGINT NOT NULL,
    ends_at       BIGINT NOT NULL
);

ALTER TABLE tokens ADD COLUMN created_by TEXT;
ALTER TABLE temporary_rules ADD COLUMN created_by TEXT;
ALTER TABLE temporary_rules ADD COLUMN reason TEXT;
ALTER TABLE forgotten_nodes ADD COLUMN cluster TEXT;

-- Random, and new with each value, so that a config's hash tells nothing of the value.
ALTER TABLE secrets ADD COLUMN version TEXT NOT NULL DEFAULT '';

-- A record with no cluster is only for users whose role covers all clusters.
ALTER TABLE audit ADD COLUMN cluster TEXT;

-- The rest fills the new columns in from the audit trail.
UPDATE audit SET cluster = COALESCE(
    (SELECT cluster FROM nodes WHERE id = audit.subject),
    (SELECT cluster FROM tokens WHERE id = audit.subject),
    (SELECT name FROM clusters WHERE name = audit.subject AND (audit.action LIKE 'infra %' OR audit.action IN (
        'access given', 'allowed for a while', 'backup taken', 'cluster applied', 'cluster deleted', 'kubectl used',
        'restore begun', 'rollout resumed', 'secrets exported', 'talosctl used'))));

INSERT INTO former_users (name)
    SELECT DISTINCT subject FROM audit WHERE action = 'user revoked' AND COALESCE(outcome, '') <> 'refused';

UPDATE users SET (created_by, created_at) = (
    SELECT actor, at FROM audit WHERE subject = users.name AND action = 'user created' AND COALESCE(outcome, '') <> 'refused'
    ORDER BY number DESC LIMIT 1);

UPDATE tokens SET created_by = (SELECT actor FROM audit WHERE subject = tokens.id AND action = 'token created' LIMIT 1);
