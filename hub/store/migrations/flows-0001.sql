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
CREATE INDEX flows_by_verdict ON flows (cluster, verdict, number);

-- The last day's records added up, for charts. `at` is the start of a quarter of an hour.
CREATE TABLE traffic (
    at      BIGINT NOT NULL,
    cluster TEXT NOT NULL,
    bytes   BIGINT NOT NULL,
    PRIMARY KEY (at, cluster)
);

-- The same by the hour. `amount` is bytes for what was allowed, and times for what was denied.
CREATE TABLE destinations (
    cluster TEXT NOT NULL,
    verdict TEXT NOT NULL,
    name    TEXT NOT NULL,
    at      BIGINT NOT NULL,
    amount  BIGINT NOT NULL,
    PRIMARY KEY (cluster, verdict, name, at)
);
