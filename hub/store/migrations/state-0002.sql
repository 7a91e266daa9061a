ALTER TABLE gateways ADD COLUMN sibling_key TEXT;
ALTER TABLE gateways ADD COLUMN drained_at BIGINT;
