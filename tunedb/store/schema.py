"""The file format. `MIGRATIONS` only grows: entry N takes a file from version N to version N + 1."""

from collections import defaultdict

APPLICATION_ID = int.from_bytes(b"TUNE")

MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE ops (
    name TEXT PRIMARY KEY,
    sizes TEXT NOT NULL,          -- JSON: each size and its buckets
    traits TEXT NOT NULL,         -- JSON: each trait and its values
    trait_defaults TEXT NOT NULL, -- JSON: the values that problems.traits leaves out
    backends TEXT NOT NULL,       -- JSON: which is the vendor's, and how each is tiled
    defaults TEXT NOT NULL        -- JSON: the default candidate for each device type
)""",
        """CREATE TABLE targets (
    id INTEGER PRIMARY KEY,
    gpu TEXT NOT NULL,
    arch TEXT,
    sm_count INTEGER,
    shared_memory INTEGER,        -- bytes that one block may use
    driver TEXT,
    runtime TEXT,                 -- CUDA or ROCm
    triton TEXT,
    torch TEXT
)""",
        """CREATE TABLE runs (
    id INTEGER PRIMARY KEY,
    uid TEXT NOT NULL UNIQUE,
    started_at TEXT NOT NULL,     -- UTC
    tunedb_version TEXT NOT NULL,
    method TEXT NOT NULL,
    revision TEXT,
    label TEXT,
    sm_clock_mhz INTEGER,         -- median while timing
    memory_clock_mhz INTEGER,
    power_limit_w REAL,
    throttling TEXT,              -- the causes seen, if any
    other_processes INTEGER       -- the most seen on the GPU at once
)""",
        """CREATE TABLE problems (
    id INTEGER PRIMARY KEY,
    op TEXT NOT NULL REFERENCES ops,
    traits TEXT NOT NULL,         -- JSON
    sizes TEXT NOT NULL,          -- JSON
    UNIQUE (op, traits, sizes)
)""",
        """CREATE TABLE candidates (
    id INTEGER PRIMARY KEY,
    op TEXT NOT NULL REFERENCES ops,
    backend TEXT NOT NULL,
    config TEXT NOT NULL,         -- JSON
    source TEXT NOT NULL,         -- fingerprint of the back end's code
    UNIQUE (op, backend, config, source)
)""",
        """CREATE TABLE measurements (
    problem_id INTEGER NOT NULL REFERENCES problems,
    target_id INTEGER NOT NULL REFERENCES targets,
    run_id INTEGER NOT NULL REFERENCES runs,
    stage TEXT NOT NULL,          -- screen: one short look; final: interleaved rounds
    candidate_id INTEGER NOT NULL REFERENCES candidates,
    time_us REAL,
    spread_us REAL,               -- interquartile range
    samples INTEGER,
    launch_us REAL,               -- host time of one launch
    shared_bytes INTEGER,
    error REAL,                   -- against the reference
    failure TEXT,                 -- null if it passed
    reason TEXT,
    PRIMARY KEY (problem_id, target_id, run_id, stage, candidate_id)
) WITHOUT ROWID""",
        """CREATE TABLE tunings (
    problem_id INTEGER NOT NULL REFERENCES problems,
    target_id INTEGER NOT NULL REFERENCES targets,
    run_id INTEGER NOT NULL REFERENCES runs, -- the run that timed the finalists
    default_id INTEGER REFERENCES candidates,
    exhaustive INTEGER NOT NULL,  -- whether every legal candidate was tried
    PRIMARY KEY (problem_id, target_id, run_id)
) WITHOUT ROWID""",
        """CREATE TABLE overrides (
    kind TEXT NOT NULL,           -- pin or ban
    op TEXT NOT NULL REFERENCES ops,
    gpu TEXT,                     -- null: any
    problem_id INTEGER REFERENCES problems, -- null: any
    backend TEXT NOT NULL,
    config TEXT NOT NULL          -- JSON; a ban covers every config with these knobs
)""",
        """CREATE VIEW timings AS
SELECT p.op, t.gpu, p.traits, p.sizes, c.backend, c.config, m.stage, m.time_us, m.spread_us, m.samples,
    m.launch_us, m.error, m.failure, m.reason, t.driver, t.triton, t.torch, r.started_at, r.label
FROM measurements m
JOIN problems p ON p.id = m.problem_id
JOIN targets t ON t.id = m.target_id
JOIN runs r ON r.id = m.run_id
JOIN candidates c ON c.id = m.candidate_id""",
    ),
    (
        """ALTER TABLE measurements ADD COLUMN position INTEGER""",  # a finalist's place in the list that ties go by
        """ALTER TABLE tunings ADD COLUMN is_bottom INTEGER NOT NULL DEFAULT 0""",
        """ALTER TABLE tunings ADD COLUMN winner_id INTEGER REFERENCES candidates""",  # only in the final that decides
        """DROP VIEW IF EXISTS winners""",  # in format 1 it spelt the rule out, as each release had it
        """CREATE VIEW winners AS
WITH dated AS (
    SELECT u.*, r.started_at, row_number() OVER (
        PARTITION BY problem_id, target_id ORDER BY r.method GLOB 'imported from *', r.started_at DESC, r.uid DESC
    ) AS age
    FROM tunings u JOIN runs r ON r.id = u.run_id
)
SELECT p.op, t.gpu, p.traits, p.sizes, c.backend, c.config, w.time_us, d.time_us AS default_us,
    d.time_us / w.time_us AS gain, u.exhaustive, t.driver, t.triton, t.torch, u.started_at,
    u.problem_id, u.target_id, u.run_id, u.is_bottom
FROM dated u
JOIN problems p ON p.id = u.problem_id
JOIN targets t ON t.id = u.target_id
JOIN candidates c ON c.id = u.winner_id
JOIN measurements w ON (w.problem_id, w.target_id, w.run_id, w.stage, w.candidate_id)
    = (u.problem_id, u.target_id, u.run_id, 'final', u.winner_id)
LEFT JOIN measurements d ON (d.problem_id, d.target_id, d.run_id, d.stage, d.candidate_id)
    = (u.problem_id, u.target_id, u.run_id, 'final', u.default_id) AND d.failure IS NULL
WHERE u.age = 1""",
    ),
    (
        """ALTER TABLE runs ADD COLUMN follows TEXT""",  # the dates of earlier runs whose clocks were ahead
        """ALTER TABLE tunings ADD COLUMN tried INTEGER NOT NULL DEFAULT 0""",  # a count of candidates
        """ALTER TABLE tunings ADD COLUMN excused TEXT""",  # earlier winners that could not enter this final
        """ALTER TABLE overrides ADD COLUMN up_to TEXT NOT NULL DEFAULT '{}'""",  # the end of each range
        """ALTER TABLE overrides ADD COLUMN stamp TEXT NOT NULL DEFAULT ''""",
        """ALTER TABLE overrides ADD COLUMN lifted INTEGER NOT NULL DEFAULT 0""",
        """ALTER TABLE measurements ADD COLUMN registers INTEGER""",
        """ALTER TABLE measurements ADD COLUMN spills INTEGER""",
        """ALTER TABLE measurements ADD COLUMN moved_bytes INTEGER""",
        """DROP VIEW IF EXISTS timings""",
        """CREATE VIEW timings AS
SELECT p.op, t.gpu, p.traits, p.sizes, c.backend, c.config, m.stage, m.time_us, m.spread_us, m.samples,
    m.launch_us, m.error, m.failure, m.reason, t.driver, t.triton, t.torch, r.started_at, r.label,
    m.registers, m.spills, m.shared_bytes, m.moved_bytes
FROM measurements m
JOIN problems p ON p.id = m.problem_id
JOIN targets t ON t.id = m.target_id
JOIN runs r ON r.id = m.run_id
JOIN candidates c ON c.id = m.candidate_id""",
        """CREATE TABLE reverts (
    uid TEXT PRIMARY KEY,         -- of a run, which need not be in this file
    stamp TEXT NOT NULL,
    lifted INTEGER NOT NULL       -- whether the revert was undone
) WITHOUT ROWID""",
        """CREATE TABLE receipts (
    name TEXT PRIMARY KEY         -- an object of a shared store whose rows this file holds
) WITHOUT ROWID""",
        """CREATE TRIGGER receipts_lapse AFTER DELETE ON measurements BEGIN DELETE FROM receipts; END""",
        """DROP VIEW IF EXISTS winners""",
        """CREATE VIEW winners AS
SELECT p.op, t.gpu, p.traits, p.sizes, c.backend, c.config, w.time_us, d.time_us AS default_us,
    d.time_us / w.time_us AS gain, u.exhaustive, t.driver, t.triton, t.torch, r.started_at,
    u.problem_id, u.target_id, u.run_id, u.is_bottom
FROM tunings u
JOIN runs r ON r.id = u.run_id
JOIN problems p ON p.id = u.problem_id
JOIN targets t ON t.id = u.target_id
JOIN candidates c ON c.id = u.winner_id
JOIN measurements w ON (w.problem_id, w.target_id, w.run_id, w.stage, w.candidate_id)
    = (u.problem_id, u.target_id, u.run_id, 'final', u.winner_id)
LEFT JOIN measurements d ON (d.problem_id, d.target_id, d.run_id, d.stage, d.candidate_id)
    = (u.problem_id, u.target_id, u.run_id, 'final', u.default_id) AND d.failure IS NULL""",
    ),
)

# By format version: the columns that it brought, each as a file of an earlier format reads.
_NEW_COLUMNS = {
    2: {"measurements": ["NULL AS position"], "tunings": ["0 AS is_bottom"]},
    3: {
        "runs": ["NULL AS follows"],
        "measurements": ["NULL AS registers", "NULL AS spills", "NULL AS moved_bytes"],
        "tunings": ["0 AS tried", "NULL AS excused"],
        "overrides": ["'{}' AS up_to", "'' AS stamp", "0 AS lifted"],
    },
}


def read_in_place(version: int) -> str | None:
    """The script that lets a reader see an older file as today's, with no copy and no write, if one can."""
    later = range(version + 1, len(MIGRATIONS) + 1)
    if not later or any(number not in _NEW_COLUMNS for number in later):
        return None
    lacking = defaultdict[str, list[str]](list)
    for number in later:
        for table, columns in _NEW_COLUMNS[number].items():
            lacking[table] += columns
    views = [f"CREATE TEMP VIEW {t} AS SELECT *, {', '.join(columns)} FROM main.{t};" for t, columns in lacking.items()]
    return "\n".join(["PRAGMA temp_store = MEMORY;", *views])


def names() -> list[str]:
    """Those of the tables and views."""
    statements = (statement for migration in MIGRATIONS for statement in migration)
    return [statement.split()[2] for statement in statements if statement.startswith("CREATE")]
