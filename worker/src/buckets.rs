//! Leads code with `s3` inputs or `s3_out` to the gateway.

use std::{fs, io, path::Path};

use tusk_client::s3_keys::format_job_access_key;
use tusk_proto::v1::Setup;

use crate::process::Environment;

pub struct Buckets {
    inputs: Vec<String>,
    has_output: bool,
    token: String,
    port: u16,
    /// Each try has an output of its own, so that one that fails leaves nothing behind.
    outlet: Option<u64>,
}

impl Buckets {
    pub fn new(setup: &Setup, port: u16) -> Self {
        Self {
            inputs: setup.s3_inputs.clone(),
            has_output: setup.s3_out,
            token: setup.code_token.clone(),
            port,
            outlet: None,
        }
    }

    pub fn outlet(&self) -> String {
        self.outlet.map(|outlet| outlet.to_string()).unwrap_or_default()
    }

    pub fn variables(&self) -> Environment {
        let (endpoint, key) = (
            format!("http://127.0.0.1:{}", self.port),
            format_job_access_key(&self.token, &self.outlet()),
        );
        let variables = [
            ("S3_ENDPOINT", &endpoint),
            ("AWS_ACCESS_KEY_ID", &key),
            ("AWS_SECRET_ACCESS_KEY", &self.token),
        ];
        let is_used = self.has_output || !self.inputs.is_empty();
        variables
            .into_iter()
            .filter(|_| is_used)
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }

    /// Returns the variables that change.
    pub fn next_try(&mut self) -> Environment {
        self.outlet = self.has_output.then(rand::random);
        self.outlet.map(|_| self.variables()).unwrap_or_default()
    }

    pub fn lay_out(&self, data: &Path) -> io::Result<()> {
        self.inputs.iter().try_for_each(|name| fs::create_dir_all(data.join(name)))
    }
}
