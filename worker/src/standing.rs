//! One process of the user's that takes datum after datum, and so loads its model once.

use std::{io, path::PathBuf};

use anyhow::Result;
use bytes::Bytes;
use rustix::process::{Pid, test_kill_process};
use tusk_proto::pps::Transform;

use crate::{
    batching::{self, Batching, Call},
    link::Link,
    log::Secrets,
    pipes::Pipes,
    process::{self, Environment, Process, Program},
    stream::Stream,
};

/// How a run of the code for one datum ended.
pub enum RunOutcome {
    Succeeded,
    Failed(String),
    /// The run says nothing about the datum, so it is repeated without counting as a try.
    Discarded,
}

impl RunOutcome {
    pub fn from_failure(failure: Option<String>) -> Self {
        failure.map_or(Self::Succeeded, Self::Failed)
    }
}

/// The `NextDatum` calls of one process.
struct CallChannel<'a> {
    batching: &'a Batching,
    /// The call that ended the previous datum, and waits for the next.
    waiting_call: Option<Call>,
    loop_pid: Option<Pid>,
}

impl CallChannel<'_> {
    fn create_concurrency_error() -> io::Error {
        io::Error::other(
            "it called NextDatum from two processes or threads, but each call ends the running \
             datum; call it from one, and set `parallelism_spec` to run datums in parallel",
        )
    }

    async fn receive_call(&mut self) -> io::Result<Call> {
        let call = self.batching.receive_call().await;
        if let Some(previous_pid) = self.loop_pid.replace(call.loop_pid)
            && previous_pid != call.loop_pid
            && test_kill_process(previous_pid).is_ok()
        {
            return Err(Self::create_concurrency_error());
        }
        Ok(call)
    }

    async fn send_datum(&mut self, env: &Environment, secrets: &Secrets) -> io::Result<()> {
        // The code has the secrets already.
        let mut lines = env
            .iter()
            .map(|(name, value)| format!("{}={}", name.display(), value.display()))
            .filter(|line| secrets.mask(line.as_bytes()) == *line)
            .collect();
        loop {
            let call = match self.waiting_call.take() {
                Some(call) => call,
                None => self.receive_call().await?,
            };
            if self.batching.has_queued_call().await && !call.response.is_closed() {
                return Err(Self::create_concurrency_error());
            }
            match call.response.send(lines) {
                Ok(()) => return Ok(()),
                Err(unsent_lines) => lines = unsent_lines,
            }
        }
    }
}

enum Channel<'a> {
    Calls(CallChannel<'a>),
    Pipes(Stream),
}

impl Channel<'_> {
    /// Returns once the code has received the datum.
    async fn send_datum(&mut self, env: &Environment, secrets: &Secrets) -> io::Result<()> {
        match self {
            Self::Pipes(stream) => stream.send_datum(env).await,
            Self::Calls(calls) => calls.send_datum(env, secrets).await,
        }
    }

    /// Returns once the code has answered and waits for the next datum.
    async fn wait_for_completion(&mut self) -> io::Result<()> {
        match self {
            Self::Pipes(stream) => stream.wait_for_completion().await,
            Self::Calls(calls) => {
                calls.waiting_call = Some(calls.receive_call().await?);
                Ok(())
            }
        }
    }

    /// Returns the error that the code reported, which is empty for success, or `None` if it has
    /// not answered.
    fn take_answer(&mut self, has_exited: bool) -> io::Result<Option<String>> {
        match self {
            Self::Pipes(stream) => {
                if has_exited {
                    stream.read_results()?;
                }
                stream.take_answer()
            }
            Self::Calls(calls) => Ok(calls.waiting_call.as_ref().map(|call| call.error.clone())),
        }
    }
}

pub struct Standing<'a> {
    /// Unset for `datum_stream`.
    batching: Option<&'a Batching>,
    folder: PathBuf,
    running: Option<(Process, Channel<'a>)>,
    retained_inputs_hash: Bytes,
}

impl<'a> Standing<'a> {
    pub fn of(transform: &Transform, batching: &'a Batching, folder: PathBuf) -> Option<Self> {
        let batching = transform.datum_batching.then_some(batching);
        (batching.is_some() || transform.datum_stream).then(|| Self {
            batching,
            folder,
            running: None,
            retained_inputs_hash: Bytes::new(),
        })
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn stop(&mut self) {
        if self.running.take().is_some() {
            process::kill_leftovers();
        }
    }

    pub fn stop_if_exited(&mut self) {
        if self.running.as_mut().is_some_and(|(process, _)| !process.is_alive()) {
            self.stop();
        }
    }

    /// Stops the process if the inputs that it may keep in memory, such as a model, have changed.
    pub fn set_retained_inputs(&mut self, hash: Bytes) {
        if hash != self.retained_inputs_hash {
            self.retained_inputs_hash = hash;
            self.stop();
        }
    }

    async fn start(
        &self,
        program: &Program,
        mut env: Environment,
    ) -> Result<(Process, Channel<'a>), String> {
        // Otherwise what it prints would be logged under a later datum.
        env.entry("PYTHONUNBUFFERED".into()).or_insert("1".into());
        let channel = match self.batching {
            Some(batching) => {
                batching.open().await;
                env.insert(batching::TOKEN_VARIABLE.into(), batching.token.clone().into());
                Channel::Calls(CallChannel { batching, waiting_call: None, loop_pid: None })
            }
            None => Channel::Pipes(
                Stream::open(&self.folder, &mut env)
                    .map_err(|why| format!("cannot make its pipes: {why}"))?,
            ),
        };
        Ok((program.start(&env)?, channel))
    }

    /// Runs one datum, and starts the process first if none is running.
    pub async fn run(
        &mut self,
        program: &Program,
        [job_env, env]: [&Environment; 2],
        link: &mut Link,
        pipes: &mut Pipes,
    ) -> Result<RunOutcome> {
        let is_new = self.running.is_none();
        let (process, channel) = match &mut self.running {
            Some(running) => running,
            None => match self.start(program, job_env.clone()).await {
                Ok(started) => self.running.insert(started),
                Err(reason) => return Ok(RunOutcome::Failed(reason)),
            },
        };

        let mut end = Ok(Ok(()));
        if is_new {
            // Loading has no timeout.
            let delivery = channel.send_datum(env, &program.secrets);
            end = program.watch(process, link, pipes, None, None, delivery).await?;
        }
        let mut is_delivered = false;
        if let Ok(Ok(())) = end {
            is_delivered = is_new;
            let completion = async {
                if !is_new {
                    channel.send_datum(env, &program.secrets).await?;
                    is_delivered = true;
                }
                channel.wait_for_completion().await
            };
            end = program.watch(process, link, pipes, None, program.timeout, completion).await?;
        }

        let has_exited = end.is_err() && !process.was_killed();
        // The process can read the datum and exit before the worker sees the empty pipe.
        if let (Err(_), Channel::Pipes(stream)) = (&end, &*channel) {
            is_delivered |= !stream.has_unread_bytes();
        }
        let is_reusable = matches!(end, Ok(Ok(())));
        let answer = match end {
            Ok(Ok(())) => channel.take_answer(false),
            Ok(Err(protocol_error)) => Err(protocol_error),
            // It ended between two datums, which is no fault of this one.
            Err(_) if !is_delivered && !is_new => {
                self.stop();
                return Ok(RunOutcome::Discarded);
            }
            Err(failure) if has_exited && is_delivered => {
                channel.take_answer(true).map(|answer| answer.or(failure))
            }
            Err(failure) => Ok(failure),
        };

        let is_valid_answer = answer.is_ok();
        let outcome = match answer {
            Ok(Some(error)) if error.is_empty() => RunOutcome::Succeeded,
            Ok(Some(error)) => RunOutcome::Failed(program.secrets.mask(error.as_bytes())),
            Ok(None) => RunOutcome::Failed(
                "it ended without an answer for the datum; it has to loop until it is stopped"
                    .into(),
            ),
            Err(protocol_error) => RunOutcome::Failed(protocol_error.to_string()),
        };
        // As in Pachyderm, an error ends a batching process.
        let is_batching_error = self.batching.is_some() && matches!(outcome, RunOutcome::Failed(_));
        if !is_reusable || !is_valid_answer || is_batching_error {
            self.stop();
        }
        Ok(outcome)
    }
}
