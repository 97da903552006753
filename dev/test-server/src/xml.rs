//! The little XML that S3 needs: elements with text, and no attributes.

/// The ampersand is first, so that escaping does not escape its own output.
const ENTITIES: [(&str, &str); 5] =
    [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&quot;"), ("'", "&apos;")];

/// One element for each pair of a name and its text.
pub(crate) fn fields(pairs: &[(&str, &str)]) -> String {
    pairs.iter().map(|(name, text)| element(name, &escape(text))).collect()
}

/// An element around markup.
pub(crate) fn element(name: &str, markup: &str) -> String {
    format!("<{name}>{markup}</{name}>")
}

/// The text of each element with this name.
pub(crate) fn texts(document: &str, name: &str) -> Vec<String> {
    let open = format!("<{name}>");
    let close = format!("</{name}>");
    let elements = document.split(&open).skip(1).filter_map(|rest| rest.split_once(&close));
    elements.map(|(text, _)| unescape(text)).collect()
}

fn escape(text: &str) -> String {
    ENTITIES.iter().fold(text.to_owned(), |text, (plain, entity)| text.replace(plain, entity))
}

fn unescape(text: &str) -> String {
    ENTITIES.iter().rfold(text.to_owned(), |text, (plain, entity)| text.replace(entity, plain))
}
