//! Shows the start of a file, by its kind.

use maud::{Markup, html};
use tusk_format::Content;
use tusk_pfs::Snapshot;

use super::{
    chrome::{empty, table},
    words::{file_link, size},
};
use crate::{failure::Outcome, pfs_api::read_range};

const TEXT_BYTES: u64 = 128 << 10;
const IMAGE_BYTES: u64 = 32 << 20;
const ROWS: usize = 100;
const COLUMNS: usize = 100;

fn extension(path: &str) -> String {
    path.rsplit_once('.').unwrap_or_default().1.to_lowercase()
}

pub fn image_type(path: &str) -> Option<&'static str> {
    Some(match &*extension(path) {
        "png" => "image/png",
        "jpg" | "jpeg" => "image/jpeg",
        "gif" => "image/gif",
        "webp" => "image/webp",
        "svg" => "image/svg+xml",
        _ => return None,
    })
}

fn cells(text: &str, delimiter: u8, is_cut: bool) -> Markup {
    let reader = csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes());
    let mut rows: Vec<_> = reader.into_records().flatten().take(ROWS + 2).collect();
    let has_more = (is_cut || rows.len() > ROWS + 1) && rows.len() > 1 && rows.pop().is_some();
    let heads: Vec<_> = rows.iter().take(1).flatten().take(COLUMNS).collect();
    html! {
        (table(&heads, html! { @for row in rows.iter().skip(1) { tr { @for cell in row.iter().take(COLUMNS) { td.mono { (cell) } } } } }))
        @if has_more || rows.iter().any(|row| row.len() > COLUMNS) { footer.muted { "These are its first rows and columns. The download has all." } }
    }
}

pub fn of(snapshot: &Snapshot, path: &str, content: Content) -> Outcome<Markup> {
    if image_type(path).is_some() && content.size <= IMAGE_BYTES {
        return Ok(
            html! { div.picture { img data-src=(file_link(&snapshot.commit.key, "/raw", path)) alt=(path); } },
        );
    }
    let mut bytes = Vec::new();
    read_range(snapshot, path, content, 0..TEXT_BYTES, |chunk| {
        bytes.extend_from_slice(&chunk);
        Ok(())
    })?;
    let (text, is_cut) = (encoding_rs::UTF_8.decode(&bytes).0, content.size > TEXT_BYTES);
    let pretty = |text: &str| {
        let pretty =
            serde_json::to_string_pretty(&serde_json::from_str::<serde_json::Value>(text).ok()?)
                .ok()?;
        // Parsing may round a number, or drop a repeated key.
        let [before, after] =
            [text, &pretty].map(|text| text.split_whitespace().collect::<String>());
        (before == after).then_some(pretty)
    };
    Ok(match &*extension(path) {
        _ if text.is_empty() => empty("This file is empty", "", ""),
        _ if text.contains('\0') => empty(
            "No preview",
            "It is not text, or an image that a browser shows. Download it to look inside.",
            "",
        ),
        "csv" => cells(&text, b',', is_cut),
        "tsv" => cells(&text, b'\t', is_cut),

        "json"
            if text.lines().count() == 1
                && let Some(pretty) = pretty(&text) =>
        {
            html! { pre.text tabindex="0" { (pretty) } }
        }
        _ => html! {
            pre.text tabindex="0" { (text) }
            @if is_cut { footer.muted { "This is its first " (size(TEXT_BYTES)) ". The download has all." } }
        },
    })
}
