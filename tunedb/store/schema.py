"""The file format. `MIGRATIONS` only grows: entry N takes a file from version N to version N + 1."""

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
        # A writer replaces it with `WINNERS`.
        """CREATE VIEW winners AS
WITH latest AS (
    SELECT u.*, r.started_at,
        row_number() OVER (PARTITION BY problem_id, target_id ORDER BY r.started_at DESC, r.uid DESC) AS age
    FROM tunings u JOIN runs r ON r.id = u.run_id
), finalists AS (
    SELECT m.*, c.backend, c.config, u.started_at, u.exhaustive, c.id IS u.default_id AS is_default,
        max(m.time_us, coalesce(m.launch_us, 0)) AS eager_us,
        max(CASE WHEN c.id = u.default_id THEN m.time_us END) OVER contest AS default_us,
        first_value(m.time_us) OVER by_time AS best_us,
        first_value(coalesce(m.spread_us, 0)) OVER by_time + coalesce(m.spread_us, 0) AS noise_us
    FROM latest u JOIN measurements m USING (problem_id, target_id, run_id) JOIN candidates c ON c.id = m.candidate_id
    WHERE u.age = 1 AND m.stage = 'final' AND m.failure IS NULL AND m.time_us > 0
    WINDOW contest AS (PARTITION BY m.problem_id, m.target_id),
        by_time AS (contest ORDER BY m.time_us, c.backend, c.config)
), tied AS (
    SELECT *, min(eager_us) OVER (PARTITION BY problem_id, target_id) AS cheapest_us
    FROM finalists
    WHERE time_us <= best_us * 1.01
        OR (time_us - best_us) * (time_us - best_us) * coalesce(samples, 1) <= 4 * noise_us * noise_us
), ranked AS (
    SELECT *, row_number() OVER (
        PARTITION BY problem_id, target_id
        ORDER BY launch_us IS NOT NULL AND eager_us > cheapest_us * 1.25, NOT is_default, time_us, backend, config
    ) AS place
    FROM tied
)
SELECT p.op, t.gpu, p.traits, p.sizes, w.backend, w.config, w.time_us, w.default_us, w.default_us / w.time_us AS gain,
    w.exhaustive, t.driver, t.triton, t.torch, w.started_at, w.problem_id, w.target_id, w.run_id
FROM ranked w JOIN problems p ON p.id = w.problem_id JOIN targets t ON t.id = w.target_id
WHERE w.place = 1""",
    ),
)

# The rule of lookup/ranking.py, for people with an SQL prompt. A property test keeps the two equal.
# It holds no data and tunedb never reads it, so it changes without a new format version.
WINNERS = """CREATE VIEW winners AS
WITH latest AS (
    SELECT u.*, r.started_at,
        row_number() OVER (PARTITION BY problem_id, target_id ORDER BY r.started_at DESC, r.uid DESC) AS age
    FROM tunings u JOIN runs r ON r.id = u.run_id
), finalists AS (
    SELECT m.*, c.backend, c.config, u.started_at, u.exhaustive, c.id IS u.default_id AS is_default,
        max(m.time_us, coalesce(m.launch_us, 0)) AS eager_us,
        max(CASE WHEN c.id = u.default_id THEN m.time_us END) OVER contest AS default_us
    FROM latest u JOIN measurements m USING (problem_id, target_id, run_id) JOIN candidates c ON c.id = m.candidate_id
    WHERE u.age = 1 AND m.stage = 'final' AND m.failure IS NULL AND m.time_us > 0
    WINDOW contest AS (PARTITION BY m.problem_id, m.target_id)
), affordable AS (
    SELECT *, row_number() OVER by_time AS place_by_time, first_value(time_us) OVER by_time AS best_us,
        first_value(coalesce(spread_us, 0)) OVER by_time + coalesce(spread_us, 0) AS noise_us
    FROM finalists f
    WHERE eager_us = time_us OR NOT EXISTS (
        SELECT 1 FROM measurements o
        WHERE (o.problem_id, o.target_id, o.run_id, o.stage) = (f.problem_id, f.target_id, f.run_id, 'final')
            AND o.failure IS NULL AND o.time_us > 0 AND o.time_us <= 1.25 * f.time_us
            AND f.eager_us > 1.25 * max(o.time_us, o.launch_us)
            AND f.eager_us - max(o.time_us, o.launch_us) > 40 * (o.time_us - f.time_us)
    )
    WINDOW by_time AS (PARTITION BY problem_id, target_id ORDER BY time_us, backend, config)
), tied AS (
    SELECT *, min(eager_us) OVER (PARTITION BY problem_id, target_id) AS cheapest_us
    FROM affordable
    WHERE place_by_time = 1 OR (time_us <= 1.01 * coalesce(default_us, time_us) AND (
        time_us <= best_us * 1.01
        OR (time_us - best_us) * (time_us - best_us) * coalesce(samples, 1) <= 4 * noise_us * noise_us
    ))
), ranked AS (
    SELECT *, row_number() OVER (
        PARTITION BY problem_id, target_id
        ORDER BY launch_us IS NOT NULL AND eager_us > cheapest_us * 1.25, NOT is_default, time_us, backend, config
    ) AS place
    FROM tied
)
SELECT p.op, t.gpu, p.traits, p.sizes, w.backend, w.config, w.time_us, w.default_us, w.default_us / w.time_us AS gain,
    w.exhaustive, t.driver, t.triton, t.torch, w.started_at, w.problem_id, w.target_id, w.run_id
FROM ranked w JOIN problems p ON p.id = w.problem_id JOIN targets t ON t.id = w.target_id
WHERE w.place = 1"""


def names() -> list[str]:
    """Those of the tables and views."""
    return [statement.split()[2] for migration in MIGRATIONS for statement in migration]
