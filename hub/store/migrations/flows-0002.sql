-- While a flow is open, its gateway's id and that gateway's run, with a space between. Otherwise empty.
ALTER TABLE flows ADD COLUMN open_in TEXT NOT NULL DEFAULT '';
CREATE INDEX open_flows ON flows (open_in) WHERE open_in <> '';

-- Records of one kind differ only in their node, their times and their amounts. `times` is the record's count.
-- A record from before this migration is of a kind of its own.
ALTER TABLE flows ADD COLUMN kind BIGINT NOT NULL DEFAULT 0;
ALTER TABLE flows ADD COLUMN times BIGINT NOT NULL DEFAULT 0;
UPDATE flows SET kind = number;
CREATE INDEX flows_by_kind ON flows (cluster, kind, last_at, number, times);

-- A filter that matches few records is run over this, and does not read the table.
CREATE INDEX flows_in_order ON flows (number, last_at, verdict, cluster, node_id);
