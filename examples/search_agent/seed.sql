CREATE TABLE articles (
    id serial PRIMARY KEY,
    title text NOT NULL,
    body text NOT NULL,
    words tsvector GENERATED ALWAYS AS (to_tsvector('english', title || ' ' || body)) STORED
);
CREATE INDEX ON articles USING gin (words);

INSERT INTO articles (title, body) VALUES
    ('Returning an item', 'Send an unused item back within 30 days for a refund.'),
    ('Returning a gift', 'A gift can be exchanged within 60 days, with the gift receipt.'),
    ('Delivery times', 'Parcels arrive in 3 working days. Express delivery takes 1 day.'),
    ('Lost parcels', 'If a parcel has not arrived after 10 days, we send a replacement.'),
    ('Warranty', 'Electrical goods are repaired free of charge for 24 months.'),
    ('Changing your password', 'Follow the link on the sign-in page. It works for 2 hours.');
