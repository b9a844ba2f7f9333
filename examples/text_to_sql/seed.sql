CREATE TABLE customers (id int PRIMARY KEY, name text NOT NULL);
CREATE TABLE orders (
    id int PRIMARY KEY,
    customer_id int NOT NULL REFERENCES customers,
    placed date NOT NULL,
    status text NOT NULL CHECK (status IN ('paid', 'shipped', 'refunded')),
    total numeric(8, 2) NOT NULL
);
CREATE TABLE refunds (id serial PRIMARY KEY, order_id int NOT NULL REFERENCES orders, amount numeric(8, 2) NOT NULL);

INSERT INTO customers SELECT n, 'Customer ' || n FROM generate_series(1, 20) n;
INSERT INTO orders
SELECT n, n % 20 + 1, date '2024-05-15' - n, (ARRAY['paid', 'shipped', 'refunded'])[n % 3 + 1], n * 2.5
FROM generate_series(1, 200) n;
