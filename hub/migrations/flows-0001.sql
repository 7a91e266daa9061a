CREATE TABLE flows (
    -- The order of writing. A record that is replaced gets a new one.
    number  BIGINT PRIMARY KEY,
    id      TEXT NOT NULL UNIQUE,
    cluster TEXT NOT NULL,
    node_id TEXT NOT NULL,
    verdict TEXT NOT NULL,
    last_at BIGINT NOT NULL,
    -- A postern.v1.Flow.
    record  BYTEA NOT NULL
);
CREATE INDEX flows_by_age ON flows (last_at);
CREATE INDEX flows_by_node ON flows (node_id, number);
