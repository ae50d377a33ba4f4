//! The real store and job code over a faulty object store, with writers, jobs and collections at once.
//!
//! A seed fixes the users' steps and the faults' draws, but not how threads take turns.
//! `TUSK_SEEDS=N` runs more seeds, and `TUSK_FIRST_SEED` others.

mod store;
mod user;
mod workers;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    time::Duration,
};

use object_store::memory::InMemory;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tempfile::TempDir;
use tusk_auth::Caller;
use tusk_pfs::{
    CommitKey, Error, Pfs, Result,
    journal::Order,
    objects::Objects,
    upkeep::{Backup, Checked, Effort},
};
use tusk_pps::{JobState, Jobs, Key, LogFilter, Pps, Proposal, Settings, spec};

use self::{
    store::{Bucket, Faulty, Weather},
    user::{Files, User, files, master, repo},
    workers::{Threads, transform},
};

const SPECS: &str = "
- {pipeline: {name: p}, input: {pfs: {repo: a, name: in, glob: /*}}, transform: {cmd: [x]}, parallelism_spec: {constant: 2}}
- {pipeline: {name: q}, input: {pfs: {repo: p, name: in, glob: /}}, transform: {cmd: [x]}}";
const NEVER: u64 = u64::MAX;
const STEPS: usize = 8;

struct Server {
    pps: Arc<Pps>,
    store: Faulty,
    folder: Arc<TempDir>,
    /// Once another has the store, this one may find that packs are gone.
    is_replaced: AtomicBool,
}

struct World {
    rng: StdRng,
    bucket: Arc<Bucket>,
    backup: Arc<InMemory>,
    users: [User; 2],
}

fn folder() -> Arc<TempDir> {
    // In memory where that can be had, since nothing here is about the server's own disk.
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap().into()
}

fn objects(store: &Arc<InMemory>) -> Objects {
    Objects::new(store.clone()).unwrap()
}

impl Server {
    /// Whether it can go on. Faults may cause errors, but never one that says data is damaged.
    fn bears<T>(&self, outcome: Result<T>) -> bool {
        match outcome {
            Ok(_) | Err(Error::Storage(_)) => !self.store.is_dead(),
            Err(_) if self.is_replaced.load(Relaxed) => false,
            Err(error) => panic!("{error}"),
        }
    }

    fn look_after(&self, round: u64, backup: &Arc<InMemory>) -> bool {
        let pfs = &self.pps.pfs;
        match round % 5 {
            1 => self.bears(pfs.collect(Effort::Routine)),
            3 => self.bears(pfs.back_up(objects(backup), Some(2), round.is_multiple_of(2))),
            _ => self.bears(pfs.collect(Effort::Thorough)),
        }
    }

    fn wait_for(&self, commit: &CommitKey) {
        let (pfs, (sender, changes)) = (&self.pps.pfs, mpsc::channel());
        let _watch = pfs.journal.watch(commit.watch_key(), move || _ = sender.send(()));
        while pfs.read(|view| view.commit(commit)).unwrap().finished.is_none() {
            changes.recv_timeout(Duration::from_secs(60)).expect("the job ends");
        }
    }

    /// Each job has the model's output and its logs, or failed for a fault. Returns how many succeeded.
    fn check_jobs(&self) -> u64 {
        let (pps, mut successes) = (&self.pps, 0);
        let read = |key: &CommitKey| files(&pps.pfs.snapshot(&key.into()).unwrap()).unwrap();
        for job in ["p", "q"]
            .into_iter()
            .flat_map(|name| pps.jobs_of(&repo(name), None, Order::Ascending).unwrap())
            .map(Result::unwrap)
        {
            let logs = pps.job_logs(&tusk_auth::Caller::Root, &job.key, LogFilter::default());
            logs.unwrap().read(&mut |_, _, _| Ok::<_, tusk_pps::Error>(())).unwrap();
            if job.state != JobState::Success {
                let causes = [
                    "object store failed",
                    "has landed",
                    "worker died",
                    "upstream pipelines failed",
                ];
                assert!(causes.iter().any(|cause| job.reason.contains(cause)), "{job:?}");
                continue;
            }
            let pins = pps.pfs.read(|view| view.commit(&job.key)).unwrap().provenance;
            let input = read(&pins.iter().find(|pin| pin.branch.repo.is_user()).unwrap().commit());
            let wanted: Files =
                input.into_iter().map(|(path, bytes)| (path, transform(&bytes).into())).collect();
            assert!(read(&job.key) == wanted, "{job:?}");
            successes += 1;
        }
        successes
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.pps.shut_down();
    }
}

fn assert_sound(pfs: &Pfs) {
    pfs.check::<Error>(&mut |(Checked::Mended(finding) | Checked::Damaged(finding))| {
        panic!("{finding}")
    })
    .unwrap();
}

impl World {
    fn new(seed: u64) -> Self {
        let users = [User::new("a", true, seed), User::new("b", false, !seed)];
        let mut world = Self {
            rng: StdRng::seed_from_u64(seed),
            bucket: Arc::default(),
            backup: Arc::default(),
            users,
        };
        let server = world.start(folder(), 0.0, NEVER).unwrap();
        let pps = &server.pps;
        pps.pfs.transact(|txn| txn.create_repo(&repo("a"), "")).unwrap();
        let proposals = spec::parse(SPECS)
            .unwrap()
            .into_iter()
            .map(|spec| Proposal::new(spec, String::new(), None));
        pps.submit(&Caller::Root, &pps.pfs.writer(), &[], proposals.collect(), &Default::default())
            .unwrap();
        world
    }

    /// `None` if it crashes on the way.
    fn start(&mut self, folder: Arc<TempDir>, fault_rate: f64, fuse: u64) -> Option<Server> {
        let weather =
            Weather { rng: StdRng::seed_from_u64(self.rng.random()), fault_rate, fuse, faults: 0 };
        let store = Faulty { bucket: self.bucket.clone(), weather: Arc::new(weather.into()) };
        let pfs = loop {
            match Pfs::open(
                Objects::new(Arc::new(store.clone())).unwrap(),
                folder.path(),
                tusk_pps::HOOKS,
            ) {
                Err(Error::Storage(_)) if store.is_dead() => return None,
                // Each failed start leaves one more record to read, so at a steady rate none might ever get through.
                Err(Error::Storage(_)) => store.weather.lock().fault_rate *= 0.9,
                opened => break opened.unwrap(),
            }
        };
        store.weather.lock().fault_rate = fault_rate;
        let threads = Threads {
            pps: Arc::default(),
            seed: self.rng.random::<u32>().into(),
            death_rate: fault_rate,
        };
        let settings = Settings {
            max_datums: 100,
            on_demand: false,
            key: Key::new(""),
            retry_delay: Duration::from_micros(300),
            remote: Arc::default(),
        };
        let pps = Pps::start(pfs.into(), Box::new(threads.clone()), settings).unwrap();
        threads.pps.set(Arc::downgrade(&pps)).unwrap();
        Some(Server { pps, store, folder, is_replaced: false.into() })
    }

    /// The users take their steps while each of the servers collects.
    fn live(&mut self, server: &Server, replaced: Option<&Server>) {
        let (is_over, backup, first_round) =
            (&AtomicBool::new(false), &self.backup, self.rng.random_range(0..5));
        std::thread::scope(|scope| {
            for server in replaced.into_iter().chain([server]) {
                scope.spawn(move || {
                    (first_round..)
                        .take_while(|&round| {
                            !is_over.load(Relaxed) && server.look_after(round, backup)
                        })
                        .count()
                });
            }
            let users = self.users.each_mut().map(|user| {
                scope.spawn(|| (0..STEPS).all(|_| server.bears(user.step(&server.pps.pfs))))
            });
            let outcomes = users.map(|user| user.join());
            is_over.store(true, Relaxed);
            outcomes.into_iter().for_each(|outcome| _ = outcome.unwrap());
        });
    }

    /// Checks everything through a new server with an empty folder. Returns how many jobs succeeded.
    fn judge(&mut self) -> u64 {
        let server = self.start(folder(), 0.0, NEVER).unwrap();
        let pfs = &server.pps.pfs;
        self.users.iter_mut().for_each(|user| user.verify(pfs).unwrap());
        let head = pfs.snapshot(&master("a")).unwrap().commit;
        if std::mem::take(&mut self.users[0].history.is_open) {
            pfs.finish_commit(&head.key, "", "").unwrap();
        }
        pfs.transact(|txn| {
            txn.refresh(repo("p").branch("master"));
            Ok::<_, Error>(())
        })
        .unwrap();
        server.wait_for(&pfs.read(|view| view.resolve(&master("q"))).unwrap().key);
        assert_eq!(
            pfs.read(|view| view.last_job(&repo("q"))).unwrap().unwrap().state,
            JobState::Success
        );

        pfs.collect(Effort::Thorough).unwrap();
        assert_sound(pfs);
        self.users.iter_mut().for_each(|user| user.verify(pfs).unwrap());
        let successes = server.check_jobs();
        let last = self.users[0].history.commits.last().unwrap();
        let wanted: Files = last
            .iter()
            .map(|(path, bytes)| (path.clone(), transform(&transform(bytes)).into()))
            .collect();
        assert!(files(&pfs.snapshot(&master("q")).unwrap()).unwrap() == wanted);

        if let Ok(backup) = Backup::open(objects(&self.backup))
            && !backup.snapshots().unwrap().is_empty()
        {
            let (restored, folder) = (Arc::default(), folder());
            backup.restore(None, &objects(&restored)).unwrap();
            assert_sound(&Pfs::open(objects(&restored), folder.path(), tusk_pps::HOOKS).unwrap());
        }

        server.pps.delete(&Caller::Root, |_| true, false, false).unwrap();
        pfs.transact(|txn| txn.delete_repos(&[repo("a"), repo("b")], false)).unwrap();
        // Workers may still hold names for a moment, and a late put may land.
        let mut sizes = (0..5).map(|_| pfs.collect(Effort::Thorough).unwrap().stored_bytes);
        assert!(sizes.any(|size| size < 3000), "the space does not come back");
        successes
    }
}

#[derive(Debug, Default)]
struct Counts {
    acknowledged: AtomicU64,
    jobs: AtomicU64,
    faults: AtomicU64,
    crashes: AtomicU64,
    takeovers: AtomicU64,
}

fn simulate(seed: u64, counts: &Counts) {
    let (mut world, mut running, mut own_folder) = (World::new(seed), None::<Server>, folder());
    for _ in 0..3 {
        let rng = &mut world.rng;
        let (fault_rate, fuse) = (
            [0.0, 0.01, 0.04][rng.random_range(0..3)],
            if rng.random() { rng.random_range(1..200) } else { NEVER },
        );
        let replaced =
            running.take().filter(|server| !server.store.is_dead() && rng.random_bool(0.6));
        if replaced.is_some() || rng.random_bool(0.3) {
            own_folder = folder();
        }
        replaced.iter().for_each(|server| server.is_replaced.store(true, Relaxed));
        running = world.start(own_folder.clone(), fault_rate, fuse);
        if let Some(server) = &running {
            world.live(server, replaced.as_ref());
            own_folder = server.folder.clone();
            counts.faults.fetch_add(server.store.weather.lock().faults, Relaxed);
            counts.takeovers.fetch_add(replaced.is_some().into(), Relaxed);
        }
        counts.crashes.fetch_add(
            running.as_ref().is_none_or(|server| server.store.is_dead()).into(),
            Relaxed,
        );
    }
    drop(running);
    counts.jobs.fetch_add(world.judge(), Relaxed);
    counts.acknowledged.fetch_add(world.users.iter().map(|user| user.acknowledged).sum(), Relaxed);
}

#[test]
fn nothing_acknowledged_is_lost_and_outputs_equal_the_model() {
    let number = |name, default| {
        std::env::var(name).map_or(default, |number: String| number.parse().unwrap())
    };
    let (first, seeds, counts) =
        (number("TUSK_FIRST_SEED", 0), number("TUSK_SEEDS", 200), Counts::default());
    let next = AtomicU64::new(first);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                for seed in std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
                    .take_while(|seed| *seed < first + seeds)
                {
                    let run = std::panic::catch_unwind(|| simulate(seed, &counts));
                    assert!(run.is_ok(), "seed {seed} failed");
                }
            });
        }
    });
    println!("{seeds} seeds: {counts:?}");
    assert!(
        counts.acknowledged.into_inner() > 20 * seeds && counts.crashes.into_inner() > seeds / 2,
        "the runs are too thin to test much"
    );
}

#[test]
fn a_crash_just_before_or_after_any_write_loses_nothing() {
    let outlives = |fuse: u64| {
        let mut world = World::new(7);
        let server = world.start(folder(), 0.0, fuse);
        let is_alive = server.as_ref().is_some_and(|server| {
            (0..6).all(|round| {
                world.users.iter_mut().all(|user| server.bears(user.step(&server.pps.pfs)))
                    && (round % 3 > 0 || server.look_after(round + 2, &world.backup))
            })
        });
        drop(server);
        world.judge();
        is_alive
    };
    let tried = (1..).find(|&fuse| outlives(fuse)).unwrap();
    println!("{tried} moments");
    assert!(tried > 60, "{tried}");
}

#[test]
fn no_refusal_rests_on_a_write_that_then_fails() {
    let mut world = World::new(1);
    let server = world.start(folder(), 0.3, NEVER).unwrap();
    let (pfs, mut refusals) = (&server.pps.pfs, 0);
    for key in (0..300).map(|number| repo(&format!("r{number}"))) {
        let _first = pfs.submit(|txn| txn.create_repo(&key, ""));
        if pfs
            .transact(|txn| txn.create_repo(&key, ""))
            .is_err_and(|why| !matches!(why, Error::Storage(_)))
        {
            pfs.read(|view| view.repo(&key)).unwrap();
            refusals += 1;
        }
    }
    assert!(refusals > 30);
}
