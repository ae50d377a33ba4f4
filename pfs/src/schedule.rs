//! Cron expressions, in UTC.

use std::{str::FromStr, time::Duration};

use chrono::{DateTime, Utc};
use croner::{
    Cron,
    parser::{CronParser, Seconds, Year},
};

use crate::{Error, Time};

const SECOND: u64 = 1_000_000;

pub enum Schedule {
    Never,
    /// In microseconds, and counted from the tick before.
    Every(u64),
    Calendar(Box<Cron>),
}

impl FromStr for Schedule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = |why: &dyn std::fmt::Display| {
            Error::Invalid(format!(
                "cron spec {text:?} is invalid: {why}; write five fields such as `0 6 * * *`, `@hourly` or `@every 10m`"
            ))
        };
        match text.trim() {
            "" => Err(invalid(&"Empty spec string")),
            "@never" => Ok(Self::Never),
            text if let Some(span) = text.strip_prefix("@every ") => {
                match humantime::parse_duration(span.trim()).map_err(|why| invalid(&why))? {
                    span if span < Duration::from_secs(1) => {
                        Err(invalid(&"ticks are at least a second apart"))
                    }
                    span => Ok(Self::Every(span.as_secs().min(u32::MAX.into()) * SECOND)),
                }
            }
            text => {
                let parser = CronParser::builder()
                    .seconds(Seconds::Disallowed)
                    .year(Year::Disallowed)
                    .sloppy_ranges(true)
                    .build();
                Ok(Self::Calendar(parser.parse(text).map_err(|why| invalid(&why))?.into()))
            }
        }
    }
}

fn date(time: Time) -> Option<DateTime<Utc>> {
    DateTime::from_timestamp((time.0 / SECOND) as i64, 0)
}

fn time(date: DateTime<Utc>) -> Option<Time> {
    Some(Time(date.timestamp_micros().try_into().ok()?))
}

impl Schedule {
    pub fn next_after(&self, last: Time) -> Option<Time> {
        match self {
            Self::Never => None,
            Self::Every(span) => Some(Time(last.0 - last.0 % SECOND + span)),
            Self::Calendar(cron) => time(cron.find_next_occurrence(&date(last)?, false).ok()?),
        }
    }

    /// Returns every tick that is after `last` and not after `now`, oldest first.
    pub fn list_ticks(&self, last: Time, now: Time) -> impl Iterator<Item = Time> {
        std::iter::successors(self.next_after(last), |tick| self.next_after(*tick))
            .take_while(move |tick| *tick <= now)
    }

    /// The last tick that is after `last` and not after `now`.
    pub fn latest(&self, last: Time, now: Time) -> Option<Time> {
        let first = self.next_after(last).filter(|first| *first <= now)?;
        match self {
            Self::Every(span) => Some(Time(now.0 - (now.0 - first.0) % span)),
            Self::Calendar(cron) => time(cron.find_previous_occurrence(&date(now)?, true).ok()?),
            Self::Never => None,
        }
    }
}

#[test]
fn a_backlog_gives_its_last_tick() {
    let at = |text: &str| Time::from(humantime::parse_rfc3339(text).unwrap());
    let (last, now) = (at("2026-01-01T00:00:07Z"), at("2027-01-04T13:20:30.5Z"));
    for (spec, tick) in [
        ("@hourly", "2027-01-04T13:00:00Z"),
        ("0/15 6 * * MON-FRI", "2027-01-04T06:45:00Z"),
        ("@every 1m", "2027-01-04T13:20:07Z"),
    ] {
        let schedule: Schedule = spec.parse().unwrap();
        assert_eq!(schedule.latest(last, now), Some(at(tick)), "{spec}");
        assert_eq!(schedule.list_ticks(at(tick), now).next(), None, "{spec}");
        assert_eq!(schedule.latest(at(tick), now), None, "{spec}");
    }
    assert!(
        ["", "* * * * * *", "@reboot", "@every 1ms", "61 * * * *"]
            .iter()
            .all(|spec| spec.parse::<Schedule>().is_err())
    );
}
