-- While there is an archive, one row with the number of the last record that it has.
CREATE TABLE archived (
    number BIGINT NOT NULL
);
