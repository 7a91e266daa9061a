-- While a flow is open, its gateway's id and that gateway's run, with a space between. Otherwise empty.
ALTER TABLE flows ADD COLUMN open_in TEXT NOT NULL DEFAULT '';
CREATE INDEX open_flows ON flows (open_in) WHERE open_in <> '';
