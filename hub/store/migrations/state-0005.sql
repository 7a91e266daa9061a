-- Null in a record from before this migration.
ALTER TABLE audit ADD COLUMN outcome TEXT;

-- When the node was last known to be connected.
ALTER TABLE nodes ADD COLUMN last_seen_at BIGINT;

-- The audit trail and the flow log know a node by its id. With this, they are still found by its name.
CREATE TABLE forgotten_nodes (
    id   TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    at   BIGINT NOT NULL
);
CREATE INDEX forgotten_nodes_by_name ON forgotten_nodes (name);

-- Each apply that changed a cluster's files.
CREATE TABLE revisions (
    cluster TEXT NOT NULL REFERENCES clusters (name) ON DELETE CASCADE,
    number  BIGINT NOT NULL,
    at      BIGINT NOT NULL,
    actor   TEXT,
    changes BIGINT NOT NULL,
    -- The file with its patches and manifests, as JSON. It is sealed.
    bundle  TEXT NOT NULL,
    PRIMARY KEY (cluster, number)
);

-- So that no check of health has to list a bucket. The hub's own store has the empty name.
CREATE TABLE latest_backups (
    cluster TEXT PRIMARY KEY,
    at      BIGINT NOT NULL
);
