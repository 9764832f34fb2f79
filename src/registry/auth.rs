//! Answers a registry's `WWW-Authenticate` challenge, with a bearer token or with basic auth.
//!
//! A token is renewed when the registry refuses it, so its lifetime is never looked at.

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::*;
use futures::TryFutureExt;
use regex_lite::Regex;
use reqwest::{
    Client, RequestBuilder, Response, StatusCode, Url,
    header::{HeaderMap, HeaderValue, WWW_AUTHENTICATE},
};
use serde::Deserialize;

use super::{
    RegistryError,
    redirect::{self, is_same_host},
    transport::read_document,
};
use crate::model::{image::Credential, names::AGENT};

#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    #[error("the registry's challenge names no token service")]
    NoRealm,
    #[error("the registry's token service is not on HTTPS, so no credential was sent")]
    InsecureRealm,
    #[error("the token service refused the request")]
    Refused,
    #[error("the token service sent no token")]
    NoToken,
}

/// The parameters of a `Bearer` challenge.
#[derive(Debug, PartialEq)]
struct BearerChallenge {
    /// The token service's URL.
    realm: Option<String>,
    service: Option<String>,
    scope: Option<String>,
}

impl BearerChallenge {
    /// Picks out `key=value` pairs wherever they stand. A strict RFC 7235 parser would drop a whole
    /// challenge for a missing comma, and so fail pulls that containerd completes.
    fn parse(challenge: &str) -> Self {
        let pair = Regex::new(r#"(\w+)=(?:"([^"]*)"|([^,\s]*))"#).expect("the pattern is valid");
        let mut parameters = BTreeMap::new();
        for found in pair.captures_iter(challenge) {
            let quoted_or_bare = found.get(2).or(found.get(3));
            let value = quoted_or_bare.map_or("", |value| value.as_str());
            parameters.insert(found[1].to_lowercase(), value.to_owned());
        }
        Self {
            realm: parameters.remove("realm"),
            service: parameters.remove("service"),
            scope: parameters.remove("scope"),
        }
    }
}

/// The first challenge of `scheme`, which must be given in lowercase.
fn find_challenge<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a str> {
    headers
        .get_all(WWW_AUTHENTICATE)
        .iter()
        .filter_map(|value| value.to_str().ok())
        .find(|challenge| challenge.to_lowercase().starts_with(scheme))
}

/// Docker's token protocol calls the field `token`, and OAuth2 calls it `access_token`.
#[derive(Deserialize)]
struct TokenResponse {
    token: Option<String>,
    access_token: Option<String>,
}

impl TokenResponse {
    fn token_in(body: &[u8]) -> Option<String> {
        let response: Self = serde_json::from_slice(body).ok()?;
        match response.access_token {
            Some(token) if !token.is_empty() => Some(token),
            _ => response.token,
        }
    }
}

pub(super) struct Authorizer<'a> {
    pub client: &'a Client,
    /// A URL of the host that sent the challenge.
    pub endpoint: &'a Url,
    /// The headers that `hosts.toml` gives that host.
    pub headers: &'a HeaderMap,
    pub repository: &'a str,
}

impl Authorizer<'_> {
    /// The `Authorization` header that answers a 401, or `None` if there is nothing to offer.
    pub async fn answer(
        &self,
        headers: &HeaderMap,
        credential: Option<&Credential>,
    ) -> Result<Option<HeaderValue>, RegistryError> {
        let answer = if let Some(challenge) = find_challenge(headers, "bearer") {
            let challenge = BearerChallenge::parse(challenge);
            let token = self.fetch_token(&challenge, credential).await?;
            format!("Bearer {token}")
        } else if let Some(credential) = credential
            && find_challenge(headers, "basic").is_some()
        {
            let pair = format!("{}:{}", credential.username, credential.password);
            format!("Basic {}", BASE64_STANDARD.encode(pair))
        } else {
            return Ok(None);
        };

        let Ok(mut header) = HeaderValue::try_from(answer) else {
            return Ok(None);
        };
        header.set_sensitive(true);
        Ok(Some(header))
    }

    /// A credential is offered by OAuth2's POST first, and then by Docker's GET, as in containerd's
    /// `doBearerAuth` (core/remotes/docker/authorizer.go).
    async fn fetch_token(
        &self,
        challenge: &BearerChallenge,
        credential: Option<&Credential>,
    ) -> Result<String, RegistryError> {
        let realm = challenge.realm.as_deref().ok_or(TokenError::NoRealm)?;
        let realm = Url::parse(realm).map_err(|_| TokenError::NoRealm)?;
        let Some(credential) = credential else {
            return self.get_token(realm, challenge, None).await;
        };
        if self.is_downgrade(&realm) {
            return Err(TokenError::InsecureRealm.into());
        }

        match self.post_token(realm.clone(), challenge, credential).await {
            // Services that have no POST say so with many different statuses.
            Err(error) if !error.is_rate_limit() && credential.identity_token.is_empty() => {
                self.get_token(realm, challenge, Some(credential)).await
            }
            outcome => outcome,
        }
    }

    async fn post_token(
        &self,
        realm: Url,
        challenge: &BearerChallenge,
        credential: &Credential,
    ) -> Result<String, RegistryError> {
        let scope = self.scopes(challenge).join(" ");
        let mut form = vec![
            ("scope", scope.as_str()),
            ("service", challenge.service.as_deref().unwrap_or_default()),
            ("client_id", AGENT),
        ];
        if credential.identity_token.is_empty() {
            form.push(("grant_type", "password"));
            form.push(("username", &credential.username));
            form.push(("password", &credential.password));
        } else {
            form.push(("grant_type", "refresh_token"));
            form.push(("refresh_token", &credential.identity_token));
        }

        self.ask(&realm, |url| {
            let may_see_credential = is_same_host(&realm, &url);
            let request = self.client.post(url);
            if may_see_credential {
                request.form(&form)
            } else {
                request
            }
        })
        .await
    }

    async fn get_token(
        &self,
        mut realm: Url,
        challenge: &BearerChallenge,
        credential: Option<&Credential>,
    ) -> Result<String, RegistryError> {
        if let Some(service) = &challenge.service {
            realm.query_pairs_mut().append_pair("service", service);
        }
        for scope in self.scopes(challenge) {
            realm.query_pairs_mut().append_pair("scope", &scope);
        }

        self.ask(&realm, |url| match credential {
            Some(credential) if is_same_host(&realm, &url) => {
                let request = self.client.get(url);
                request.basic_auth(&credential.username, Some(&credential.password))
            }
            _ => self.client.get(url),
        })
        .await
    }

    /// Sends the request that `request_to` makes for the realm, and for each URL that it leads to.
    async fn ask(
        &self,
        realm: &Url,
        request_to: impl Fn(Url) -> RequestBuilder,
    ) -> Result<String, RegistryError> {
        let send = |url: Url| {
            let is_on_endpoint = is_same_host(self.endpoint, &url);
            let mut request = request_to(url);
            if is_on_endpoint {
                request = request.headers(self.headers.clone());
            }
            request.send().err_into()
        };
        let arrival = redirect::follow(realm, realm.authority(), send).await?;
        read_token(arrival.response).await
    }

    /// The challenge's scopes, and always the right to pull the repository.
    fn scopes(&self, challenge: &BearerChallenge) -> Vec<String> {
        let named = challenge.scope.as_deref().unwrap_or_default();
        let mut scopes = BTreeSet::from_iter(named.split_whitespace().map(String::from));
        scopes.insert(format!("repository:{}:pull", self.repository));
        Vec::from_iter(scopes)
    }

    /// Whether an HTTPS registry names a token service that is reached in the clear over a network.
    fn is_downgrade(&self, realm: &Url) -> bool {
        let is_local = matches!(realm.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
        self.endpoint.scheme() == "https" && realm.scheme() != "https" && !is_local
    }
}

async fn read_token(response: Response) -> Result<String, RegistryError> {
    let status = response.status();
    if matches!(status, StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND) {
        return Err(TokenError::Refused.into());
    }
    if !status.is_success() {
        return Err(RegistryError::from_status(&response));
    }

    let body = read_document(response).await?;
    Ok(TokenResponse::token_in(&body).ok_or(TokenError::NoToken)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::registry::mock::{self, MockRegistry, MockResponse};

    const TOKEN: &[u8] = br#"{"token": "issued"}"#;

    async fn token_from(realm: &str, credential: &Credential) -> Result<String, RegistryError> {
        let authorizer = Authorizer {
            client: &mock::transport().client(&Default::default()).unwrap(),
            endpoint: &"https://r.example/v2".parse().unwrap(),
            headers: &HeaderMap::new(),
            repository: "app",
        };
        let challenge = BearerChallenge::parse(&format!("Bearer realm=\"{realm}\""));
        authorizer.fetch_token(&challenge, Some(credential)).await
    }

    #[test]
    fn a_challenge_is_read_however_loosely_it_is_written() {
        let expected = BearerChallenge {
            realm: Some("https://r.example/token".into()),
            service: Some("lab".into()),
            scope: Some("repository:a:pull,push".into()),
        };
        for challenge in [
            r#"Bearer realm="https://r.example/token",service="lab",scope="repository:a:pull,push""#,
            r#"Bearer Realm="https://r.example/token" service=lab scope="repository:a:pull,push""#,
            r#"bearer scope="repository:a:pull,push", realm=https://r.example/token, service=lab"#,
        ] {
            assert_eq!(BearerChallenge::parse(challenge), expected, "{challenge}");
        }
    }

    #[tokio::test]
    async fn a_credential_is_not_sent_in_the_clear() {
        let outcome = token_from("http://auth.invalid", &mock::password("secret")).await;

        assert!(matches!(
            outcome,
            Err(RegistryError::Token(TokenError::InsecureRealm))
        ));
    }

    #[tokio::test]
    async fn an_identity_token_is_posted_and_kept_out_of_the_url() {
        let service = MockRegistry::start(|_| MockResponse::ok(TOKEN)).await;
        let credential = Credential {
            identity_token: "refresh".into(),
            ..Credential::default()
        };

        token_from(&service.url(), &credential).await.unwrap();

        let request = &service.requests()[0];
        assert_eq!(request.line, "POST /v2");
        assert!(request.body.contains("refresh_token=refresh"));
    }

    #[tokio::test]
    async fn a_password_is_offered_by_whichever_method_the_service_has() {
        for method in ["POST", "GET"] {
            let service = MockRegistry::start(move |request| {
                let is_signed_in = request.body.contains("password=secret")
                    || request.header("authorization").is_some();
                if request.line.starts_with(method) && is_signed_in {
                    MockResponse::ok(TOKEN)
                } else {
                    MockResponse::status(405)
                }
            })
            .await;

            let token = token_from(&service.url(), &mock::password("secret")).await;
            assert_eq!(token.unwrap(), "issued", "{method}");
        }
    }

    #[tokio::test]
    async fn a_token_service_is_followed_to_another_host_without_the_credential() {
        let other = MockRegistry::start(|request| match request.number {
            0 => MockResponse::status(401),
            _ => MockResponse::ok(TOKEN),
        })
        .await;
        let redirect = MockResponse::redirect(&other.url());
        let service = MockRegistry::start(move |_| redirect.clone()).await;

        let token = token_from(&service.url(), &mock::password("secret")).await;

        assert_eq!(token.unwrap(), "issued");
        for request in other.requests() {
            assert_eq!(request.body, "");
            assert_eq!(request.header("authorization"), None);
        }
    }
}
