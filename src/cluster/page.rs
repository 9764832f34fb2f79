//! Fetches and reads one page of a list.
//!
//! A large cluster's pods are hundreds of megabytes of JSON, so a page travels compressed, and the
//! next one is asked for while this one is read.

use std::{
    fmt,
    io::{self, Read},
    marker::PhantomData,
};

use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;
use http::{
    HeaderValue, StatusCode,
    header::{ACCEPT_ENCODING, CONTENT_ENCODING},
};
use kube::{
    api::ListParams,
    core::{ListMeta, Request, Status},
};
use serde::{
    Deserializer,
    de::{DeserializeOwned, IgnoredAny, MapAccess, Visitor},
};

use super::Cluster;

impl Cluster {
    /// Returns the page's JSON.
    ///
    /// kube's own `gzip` feature is not used, because it would switch flate2, and so every pull,
    /// to a slower backend.
    pub(super) async fn fetch_page(&self, path: &str, params: &ListParams) -> kube::Result<Bytes> {
        let call = Request::new(path).list(params);
        let mut call = call.map_err(kube::Error::BuildRequest)?;
        if self.may_compress {
            let gzip = HeaderValue::from_static("gzip");
            call.headers_mut().insert(ACCEPT_ENCODING, gzip);
        }
        let (head, body) = self.client.send(call.map(Into::into)).await?.into_parts();

        let body = body.collect_bytes().await?;
        let encoding = head.headers.get(CONTENT_ENCODING);
        let content = match encoding {
            Some(encoding) if encoding == "gzip" => inflated(&body),
            _ => Ok(body),
        };
        if !head.status.is_success() {
            return Err(refusal(head.status, &content.unwrap_or_default()));
        }
        content.map_err(|error| kube::Error::Service(error.into()))
    }
}

fn inflated(body: &[u8]) -> io::Result<Bytes> {
    let mut content = Vec::new();
    MultiGzDecoder::new(body).read_to_end(&mut content)?;
    Ok(content.into())
}

/// The API server answers with a Status, and a proxy in front of it with any text or none.
fn refusal(code: StatusCode, body: &[u8]) -> kube::Error {
    let status = match serde_json::from_slice::<Status>(body) {
        Ok(status) if !status.message.is_empty() => status,
        _ => match String::from_utf8_lossy(body).trim() {
            "" => Status::failure(&code.to_string(), ""),
            words => Status::failure(words, ""),
        },
    };
    kube::Error::Api(status.with_code(code.as_u16()).boxed())
}

/// Returns the page's items. If there is another page, `continue_with` gets its token as soon as
/// that has been read, which for Kubernetes' own kinds is before any item.
pub(super) fn read<K: DeserializeOwned>(
    json: &[u8],
    continue_with: impl FnMut(String),
) -> kube::Result<Vec<K>> {
    let mut deserializer = serde_json::Deserializer::from_slice(json);
    let visitor = PageVisitor {
        continue_with,
        items: PhantomData,
    };
    let items = deserializer.deserialize_map(visitor);
    let items = items.map_err(kube::Error::SerdeError)?;
    deserializer.end().map_err(kube::Error::SerdeError)?;
    Ok(items)
}

struct PageVisitor<K, F> {
    continue_with: F,
    items: PhantomData<K>,
}

impl<'de, K: DeserializeOwned, F: FnMut(String)> Visitor<'de> for PageVisitor<K, F> {
    type Value = Vec<K>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of objects")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Vec<K>, A::Error> {
        let mut items = None;
        let mut has_metadata = false;
        while let Some(name) = fields.next_key::<String>()? {
            match name.as_str() {
                "metadata" => {
                    has_metadata = true;
                    let token = fields.next_value::<ListMeta>()?.continue_;
                    if let Some(token) = token.filter(|token| !token.is_empty()) {
                        (self.continue_with)(token);
                    }
                }
                "items" => items = fields.next_value()?,
                _ => _ = fields.next_value::<IgnoredAny>()?,
            }
        }
        // Any other JSON object, such as a proxy's, must not pass for an empty list.
        if !has_metadata {
            return Err(serde::de::Error::missing_field("metadata"));
        }
        Ok(items.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn items_and_token(json: &str) -> kube::Result<(Vec<u8>, Option<String>)> {
        let mut token = None;
        let items = read(json.as_bytes(), |it| token = Some(it))?;
        Ok((items, token))
    }

    #[test]
    fn the_token_is_found_before_the_items_or_after_them() {
        for json in [
            r#"{"kind": "List", "metadata": {"continue": "next"}, "items": [1, 2]}"#,
            r#"{"items": [1, 2], "kind": "List", "metadata": {"continue": "next"}}"#,
        ] {
            let page = items_and_token(json).unwrap();
            assert_eq!(page, (vec![1, 2], Some("next".into())));
        }
    }

    #[test]
    fn a_last_page_may_have_an_empty_token_and_null_items() {
        let page = items_and_token(r#"{"metadata": {"continue": ""}, "items": null}"#);

        assert_eq!(page.unwrap(), (Vec::new(), None));
    }

    #[test]
    fn what_is_no_whole_list_is_an_error() {
        for json in [
            "{}",
            "[]",
            r#"{"metadata": {}, "items": [1"#,
            r#"{"metadata": {}} {}"#,
        ] {
            assert!(items_and_token(json).is_err(), "{json}");
        }
    }

    #[test]
    fn a_refusal_keeps_its_code_and_its_words_whoever_sent_it() {
        let of_server =
            r#"{"kind": "Status", "status": "Failure", "message": "no entry", "code": 403}"#;
        let of_proxy = r#"{"error": "denied"}"#;
        for (body, expected) in [
            (of_server, "no entry"),
            ("no entry\n", "no entry"),
            (of_proxy, of_proxy),
            ("", "403 Forbidden"),
        ] {
            let kube::Error::Api(status) = refusal(StatusCode::FORBIDDEN, body.as_bytes()) else {
                panic!("{body} is no refusal");
            };
            assert_eq!((status.code, &*status.message), (403, expected));
        }
    }
}
