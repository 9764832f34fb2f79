//! Follows redirects, and says whether secrets may go along.

use reqwest::{Response, Url, header::LOCATION};

use super::RegistryError;

/// Go's HTTP client, and so containerd, gives up after this many.
const MAX_REDIRECTS: usize = 10;

/// The first response that was no redirect.
pub(super) struct Arrival {
    pub response: Response,
    /// Where it came from, if that is not where the request began.
    pub redirect: Option<Url>,
}

/// Calls `send` for `start` and for each URL that it leads to. An error blames `host`.
pub(super) async fn follow<Sending: Future<Output = Result<Response, RegistryError>>>(
    start: &Url,
    host: &str,
    send: impl Fn(Url) -> Sending,
) -> Result<Arrival, RegistryError> {
    let mut redirect = None;
    for _ in 0..MAX_REDIRECTS {
        let response = send(redirect.as_ref().unwrap_or(start).clone()).await?;
        match location_of(&response) {
            Some(location) => redirect = Some(location),
            None => return Ok(Arrival { response, redirect }),
        }
    }
    let host = host.to_owned();
    Err(RegistryError::RedirectLoop { host })
}

/// The URL that a response redirects to, if it does.
pub(super) fn location_of(response: &Response) -> Option<Url> {
    if !response.status().is_redirection() {
        return None;
    }
    let location = response.headers().get(LOCATION)?.to_str().ok()?;
    response.url().join(location).ok()
}

/// Whether what is meant for `trusted` may be sent to `url`. The host and any stated port must be
/// the same, and HTTPS must not be given up.
pub(super) fn is_same_host(trusted: &Url, url: &Url) -> bool {
    let is_as_safe = url.scheme() == trusted.scheme() || url.scheme() == "https";
    url.authority() == trusted.authority() && is_as_safe
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_stay_on_their_host_and_never_leave_https() {
        for (trusted, url, expected) in [
            ("https://r.example/v2", "https://r.example/download", true),
            ("http://r.example", "https://r.example", true),
            ("https://r.example", "http://r.example", false),
            ("https://r.example", "https://r.example:8443", false),
            ("https://r.example", "https://cdn.r.example", false),
        ] {
            let is_same = is_same_host(&trusted.parse().unwrap(), &url.parse().unwrap());
            assert_eq!(is_same, expected, "{trusted} to {url}");
        }
    }
}
