//! `gc`, `fsck`, `backup` and `restore`.

use std::{num::NonZeroU32, path::PathBuf, time::SystemTime};

use anyhow::{Result, ensure};
use clap::Args;
use tusk_client::Client;
use tusk_pfs::{Time, objects::Objects, upkeep};
use tusk_proto::{
    pfs::FsckRequest,
    v1::{BackUpRequest, CollectGarbageRequest, Collected},
};

use crate::{
    engine::{Engine, TakeOverFlag},
    local_path::{create_local_path_parser, parse_store_location},
    output::{self, Format, count},
    progress::Meter,
    session::Session,
};

fn size(bytes: u64) -> String {
    output::size(bytes as i64)
}

#[derive(Args)]
struct Place {
    /// Work on the store in this folder of `tusk run` or `tusk serve` [default: the context's server]
    #[arg(long, value_name = "STATE", value_parser = create_local_path_parser())]
    dir: Option<PathBuf>,
    #[command(flatten)]
    take_over: TakeOverFlag,
}

impl Place {
    fn with_client(
        &self,
        session: &Session,
        is_dry_run: bool,
        work: impl Fn(&Client) -> Result<()>,
    ) -> Result<()> {
        let Some(dir) = &self.dir else { return work(session.open()?.0) };
        ensure!(
            dir.join("store").is_dir(),
            "{} holds no store; for one that is elsewhere, start `tusk serve` and leave out --dir",
            dir.display()
        );
        Engine::for_upkeep().with_server(dir, self.take_over.get_store_access(is_dry_run), work)
    }
}

/// Free the space of deleted data, and apply the repos' retention rules
#[derive(Args)]
pub struct Gc {
    /// Only say what would be freed
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    place: Place,
    #[command(flatten)]
    format: Format,
}

impl Gc {
    pub fn run(self, session: &Session) -> Result<()> {
        self.place.with_client(session, self.dry_run, |client| {
            let meter = Meter::new("", true);
            let request = CollectGarbageRequest { dry_run: self.dry_run };
            let report = client.call_ticking(client.tusk().collect_garbage(request), || {
                meter.show(|| "collecting".into())
            })?;
            drop(meter);
            self.format.fields(
                &report,
                |&Collected {
                     freed_bytes,
                     stored_bytes,
                     held_bytes,
                     expired_commits,
                     damaged_packs,
                     ..
                 }| {
                    let unless_zero =
                        |number: u64, text: String| if number == 0 { String::new() } else { text };
                    vec![
                        (
                            if self.dry_run { "Would Free" } else { "Freed" },
                            format!("{} ({freed_bytes} bytes)", size(freed_bytes)),
                        ),
                        (if self.dry_run { "Would Remain" } else { "Stored" }, size(stored_bytes)),
                        (
                            "Expired Commits",
                            unless_zero(expired_commits, expired_commits.to_string()),
                        ),
                        (
                            "Held",
                            unless_zero(
                                held_bytes,
                                format!(
                                    "{}, until the writes and jobs that are running have ended",
                                    size(held_bytes)
                                ),
                            ),
                        ),
                        (
                            "Damaged Packs",
                            unless_zero(
                                damaged_packs,
                                format!("{damaged_packs}; `tusk fsck` names the files"),
                            ),
                        ),
                    ]
                },
            )
        })
    }
}

/// Read all stored data, and name the files and commits that are damaged
#[derive(Args)]
pub struct Fsck {
    /// Accepted for pachctl's sake: what can be mended always is
    #[arg(short, long, hide = true)]
    fix: bool,
    #[command(flatten)]
    place: Place,
}

impl Fsck {
    pub fn run(self, session: &Session) -> Result<()> {
        self.place.with_client(session, false, |client| {
            let mut is_sound = true;
            for finding in client.stream(client.pfs().fsck(FsckRequest { fix: self.fix, zombie_check: None }))? {
                let finding = finding?;
                is_sound &= finding.error.is_empty();
                output::say(output::one_line(&if finding.error.is_empty() { format!("Note: {}", finding.fix) } else { format!("Error: {}", finding.error) }))?;
            }
            ensure!(is_sound, "The store is damaged. Putting a file again, anywhere and without --sync, heals it in every commit.");
            output::say("No errors found.")
        })
    }
}

fn moment(time: Time) -> String {
    humantime::format_rfc3339_micros(time.into()).to_string()
}

fn parse_moment(text: &str) -> Result<SystemTime, &'static str> {
    humantime::parse_rfc3339_weak(text)
        .map_err(|_| "write a date and a time, as in 2027-01-04T12:00:00Z")
}

fn check_sound(damaged_packs: u64) -> Result<()> {
    ensure!(
        damaged_packs == 0,
        "The copy is made, but has {} damaged; `tusk fsck` names the files. Once they are healed, `tusk gc` removes such packs.",
        count(damaged_packs, "pack")
    );
    Ok(())
}

/// Copy the store to another place while it is in use. Later backups there send only what is new
#[derive(Args)]
pub struct Backup {
    /// A folder on the server's machine, s3://BUCKET/PREFIX, gs://… or az://…
    #[arg(value_name = "URL", value_parser = parse_store_location)]
    to: String,
    /// Delete all but the newest N snapshots there
    #[arg(long, value_name = "N")]
    keep: Option<NonZeroU32>,
    /// Read all that earlier backups copied, and send again what is damaged there [default: each copy once in 30 days]
    #[arg(long)]
    verify: bool,
    #[command(flatten)]
    place: Place,
    #[command(flatten)]
    format: Format,
}

impl Backup {
    pub fn run(self, session: &Session) -> Result<()> {
        let url = if self.to.contains("://") {
            self.to.clone()
        } else {
            std::path::absolute(&self.to)?.to_string_lossy().into()
        };
        self.place.with_client(session, false, |client| {
            let meter = Meter::new("", true);
            let request = BackUpRequest {
                url: url.clone(),
                keep: self.keep.map_or(0, u32::from),
                verify: self.verify,
            };
            let snapshot = client
                .call_ticking(client.tusk().back_up(request), || meter.show(|| "copying".into()))?;
            drop(meter);
            self.format.fields(&snapshot, |snapshot| {
                let time = snapshot.time.and_then(|time| SystemTime::try_from(time).ok());
                vec![
                    ("Snapshot", time.map(|time| moment(time.into())).unwrap_or_default()),
                    ("Copied", size(snapshot.copied_bytes)),
                    ("Total", size(snapshot.total_bytes)),
                ]
            })?;
            check_sound(snapshot.damaged_packs)
        })
    }
}

/// Make a new store from a backup. It needs no server
#[derive(Args)]
pub struct Restore {
    /// Where `tusk backup` wrote
    #[arg(value_name = "URL", value_parser = parse_store_location)]
    from: String,
    /// An empty folder or prefix, for `tusk serve --store`
    #[arg(long, value_name = "URL", required_unless_present = "list", value_parser = parse_store_location)]
    store: Option<String>,
    /// Take the last snapshot that is not after this time in UTC [default: the newest]
    #[arg(long, value_name = "TIME", value_parser = parse_moment)]
    at: Option<SystemTime>,
    /// Only list the snapshots
    #[arg(long, conflicts_with_all = ["store", "at"])]
    list: bool,
}

impl Restore {
    pub fn run(self, _: &Session) -> Result<()> {
        ensure!(
            self.from.contains("://") || std::path::Path::new(&self.from).is_dir(),
            "there is no folder {}",
            self.from
        );
        let backup = upkeep::Backup::open(Objects::open_backup(&self.from)?)?;
        let Some(store) = self.store else {
            return backup.snapshots()?.into_iter().map(moment).try_for_each(output::say);
        };
        let copied = backup.restore(self.at.map(Time::from), &Objects::open(&store)?)?;
        output::say(format_args!(
            "Restored the snapshot of {} ({}). Use it with `tusk serve --store {store}`.",
            moment(copied.snapshot),
            size(copied.total_bytes)
        ))?;
        output::note(
            "Pipelines with egress, a spout, a service, a cron input or secrets come back stopped, since \
             the original store may still run them. Start each with `tusk start pipeline NAME`.",
        );
        check_sound(copied.damaged_packs)
    }
}
