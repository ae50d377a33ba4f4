//! The name of the Kubernetes Service of a pipeline version.

use tusk_format::Hash;
use tusk_pfs::RepoKey;

/// The limit of a DNS label (RFC 1035), which a Service's name must be.
const MAX_NAME_LENGTH: usize = 63;
const HASH_LENGTH: usize = 8;

pub struct ServiceNames {
    /// `PROJECT-PIPELINE-vN-user`, if that is a valid name. Other pipelines can have the same one.
    pub plain: Option<String>,
    /// A valid name that no other pipeline has, in this store or in another.
    pub unique: String,
}

impl ServiceNames {
    pub fn new(store_id: &str, pipeline: &RepoKey, version: u64) -> Self {
        let mut prefix =
            format!("{}-{}", pipeline.project, pipeline.name).to_lowercase().replace('_', "-");
        let suffix = format!("-v{version}-user");
        let starts_with_letter = prefix.starts_with(|first: char| first.is_ascii_alphabetic());

        let mut plain = None;
        if starts_with_letter && prefix.len() + suffix.len() <= MAX_NAME_LENGTH {
            plain = Some(format!("{prefix}{suffix}"));
        }

        let identity = format!("{store_id}/{}/{}", pipeline.project, pipeline.name);
        let hashed_suffix = format!("-{}{suffix}", get_short_hash(&identity));
        if !starts_with_letter {
            prefix.insert_str(0, "p-");
        }
        prefix.truncate(MAX_NAME_LENGTH - hashed_suffix.len());
        Self { plain, unique: format!("{prefix}{hashed_suffix}") }
    }

    pub fn iter(&self) -> impl Iterator<Item = &String> {
        self.plain.iter().chain([&self.unique])
    }
}

pub fn get_short_hash(text: &str) -> String {
    Hash::of_chunk(text.as_bytes()).to_string()[..HASH_LENGTH].into()
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    fn get_names(project: &str, pipeline: &str) -> ServiceNames {
        ServiceNames::new("store", &RepoKey::user(project, pipeline), 12)
    }

    #[test]
    fn the_plain_name_is_the_documented_one() {
        assert_eq!(get_names("default", "My_svc").plain.unwrap(), "default-my-svc-v12-user");
    }

    #[test]
    fn all_names_are_dns_labels_and_unique_names_differ() {
        let long_name = "a".repeat(50);
        let names = ["a", "A", "a-b", "a_b", "b-a", "3d", "a_", &long_name];
        let all = itertools::iproduct!(names, names)
            .map(|(project, pipeline)| get_names(project, pipeline))
            .collect_vec();

        assert!(all.iter().map(|names| &names.unique).all_unique());
        for name in all.iter().flat_map(ServiceNames::iter) {
            assert!(name.len() <= MAX_NAME_LENGTH, "{name}");
            assert!(name.starts_with(|first: char| first.is_ascii_lowercase()), "{name}");
            assert!(name.chars().all(|next| matches!(next, 'a'..='z' | '0'..='9' | '-')), "{name}");
        }
    }
}
