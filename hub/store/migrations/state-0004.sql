-- From here on, the JSON of a cluster's progress keeps the sensitive part of a diagnostic apart. This migration also
-- keeps out the hubs that cannot read that.
CREATE INDEX nodes_by_token ON nodes (token_id);
