//! `jqFilter`

use tusk_proto::json::{Keys, to_json};
use tusk_script::Helper;

use crate::failure::{Failure, Outcome};

pub struct Filter(Option<Helper>);

fn invalid(why: impl std::fmt::Display) -> Failure {
    Failure::invalid(format!("cannot use the jqFilter: {why}"))
}

impl Filter {
    pub fn new(code: &str) -> Outcome<Self> {
        (!code.is_empty()).then(|| Helper::filter(code)).transpose().map(Self).map_err(invalid)
    }

    pub fn keeps(&mut self, item: &(impl prost::Name + Default)) -> Outcome<bool> {
        self.0.as_mut().map_or(Ok(true), |helper| {
            helper.keeps(&to_json(item, Keys::Snake).map_err(invalid)?).map_err(invalid)
        })
    }
}
