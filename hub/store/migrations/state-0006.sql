-- The secrets that a cluster's file names. One may be set before its cluster is made, so there is no foreign key.
CREATE TABLE secrets (
    cluster    TEXT NOT NULL,
    name       TEXT NOT NULL,
    -- It is sealed.
    value      TEXT NOT NULL,
    updated_at BIGINT NOT NULL,
    PRIMARY KEY (cluster, name)
);

ALTER TABLE gateways ADD COLUMN has_mirror BIGINT NOT NULL DEFAULT 0;
