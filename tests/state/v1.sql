-- A state file of format 1, with one record of each kind. Every later release must open it whole: never edit it.
PRAGMA user_version = 1;
CREATE TABLE secrets (name TEXT PRIMARY KEY, value BLOB NOT NULL) STRICT;
CREATE TABLE records (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    config TEXT NOT NULL,
    shelf TEXT NOT NULL,
    server TEXT NOT NULL,
    value TEXT NOT NULL,
    UNIQUE (config, shelf, server)
) STRICT;
INSERT INTO secrets VALUES ('session-key', zeroblob(32));
INSERT INTO records (config, shelf, server, value) VALUES
    ('CONFIG', 'servers', 'added', '{"url":"http://127.0.0.1:9/mcp","pin":true}'),
    ('CONFIG', 'listings', 'added', '{"connection":"c90b94ae7f5ce9c3b01917e139415f25742610e69ebd601e8bc74ca4df3492f5","listedAt":99999999999,"speaks":"legacy","listing":{"tools":[{"name":"same","description":"a","inputSchema":{"type":"object"}},{"name":"changed","description":"b","inputSchema":{"type":"object"}}],"prompts":[],"resources":[],"templates":[],"instructions":null,"features":{"tools":true}}}'),
    ('CONFIG', 'pins', 'added', '{"same":{"name":"same","description":"a","inputSchema":{"type":"object"}},"changed":{"name":"changed","description":"a","inputSchema":{"type":"object"}}}'),
    ('CONFIG', 'tokens', 'signed-in', '{"terms":"9f62303d2d8427f14e01374a4b9408d0c2acbde32c3b7ccd88c6ca4e827b9776","serial":1,"access":{"token":"kept","renewAtMs":99999999999000,"expiresAtMs":99999999999000},"refreshToken":"r","scope":null,"issuer":{"tokenUrl":"http://127.0.0.1:9/token","resource":"http://server.invalid/mcp","clientId":"id","registeredSecret":null,"basicAuth":true},"challenge":null}');
