CREATE EXTENSION pg_trgm;
CREATE TYPE status AS ENUM ('paid', 'refunded');
CREATE TABLE orders (id serial PRIMARY KEY, status status NOT NULL, total numeric(8, 2), placed date);
INSERT INTO orders VALUES (10, 'paid', 5, '2024-05-14'), (20, 'paid', 7.5, '2024-04-20'), (30, 'paid', 9, '2024-01-01');
CREATE TABLE lines (order_id int REFERENCES orders ON DELETE CASCADE, sku text, amount int, PRIMARY KEY (order_id, sku));
INSERT INTO lines VALUES (10, 'mug', 1), (20, 'mug', 2);
CREATE TABLE notes (text text);
INSERT INTO notes VALUES ('same'), ('same'), ('other');
CREATE SCHEMA crm;
CREATE TABLE crm."Odd % name" (
    id uuid PRIMARY KEY, at timestamptz, ends date, data jsonb, tags text[], blob bytea, score float8, span int4range
);
INSERT INTO crm."Odd % name" VALUES
    ('00000000-0000-0000-0000-000000000001', now(), 'infinity', '{"a": [1]}', '{x,y}', '\x00ff', 0.1, '[1,5)');
CREATE TABLE events (id int, year int, PRIMARY KEY (id, year)) PARTITION BY LIST (year);
CREATE TABLE events_2023 PARTITION OF events FOR VALUES IN (2023);
CREATE TABLE events_2024 PARTITION OF events FOR VALUES IN (2024);
INSERT INTO events VALUES (1, 2023);
CREATE TABLE filler AS SELECT n, 'filler text ' || n AS text FROM generate_series(1, 2000) n;
ALTER TABLE filler ADD PRIMARY KEY (n);
DO $$ BEGIN EXECUTE format('ALTER DATABASE %I SET search_path = public, crm', current_database()); END $$;
