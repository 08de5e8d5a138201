//! Reaching the store that a command is for: by opening `--dir`, or by connecting to `--server`.

use std::env;
use std::path::Path;

use shardsplit::{AsyncStore, Builder, Remote, Store, Token};

use crate::args::Target;
use crate::failure::{Failure, Result};

pub const TOKEN_VARIABLE: &str = "SHARDSPLIT_TOKEN";

impl Target {
    /// Runs `command` on a store that exists.
    pub async fn with(&self, command: impl AsyncFnOnce(&AsyncStore) -> Result) -> Result {
        closing(self.reach(false).await?, command).await
    }

    /// Like [`Self::with`], but creates the store if the directory has none.
    pub async fn with_new(&self, command: impl AsyncFnOnce(&AsyncStore) -> Result) -> Result {
        closing(self.reach(true).await?, command).await
    }

    /// For a command that only a directory will do for.
    pub fn builder(&self) -> Result<Builder> {
        let dir = self.dir.as_ref().ok_or_else(|| match self.server {
            Some(_) => {
                Failure::usage("this command works on a directory: use --dir DIR in place of --server")
            }
            None => Failure::usage("this command needs a store: add --dir DIR or --server ADDR"),
        })?;
        Ok(Store::builder(dir).create_if_missing(false).resume_jobs(false).follow_policy(false))
    }

    async fn reach(&self, create_if_missing: bool) -> Result<AsyncStore> {
        let Some(addresses) = &self.server else {
            return Ok(embed(self.builder()?.create_if_missing(create_if_missing).open()?));
        };
        let remote = Remote::new(addresses).insecure(self.insecure);
        let remote =
            token(self.token_file.as_deref(), TOKEN_VARIABLE)?.into_iter().fold(remote, Remote::token);
        Ok(AsyncStore::connect(self.tls_ca.iter().fold(remote, Remote::ca_file)).await?)
    }
}

/// No flag takes a token itself, since command lines are there for all to see.
pub fn token(file: Option<&Path>, variable: &str) -> Result<Option<Token>> {
    match (file, env::var_os(variable)) {
        (Some(file), _) => Ok(Some(Token::read(file)?)),
        (None, Some(text)) => {
            let token = text.to_string_lossy().parse();
            token.map(Some).map_err(|error| Failure::usage(format_args!("{variable}: {error}")))
        }
        (None, None) => Ok(None),
    }
}

pub fn embed(store: Store) -> AsyncStore {
    // It runs only in the foreground, where its progress shows.
    store.cleanup().pause();
    AsyncStore::new(store)
}

/// Closes the store whatever comes of `command`.
pub async fn closing(store: AsyncStore, command: impl AsyncFnOnce(&AsyncStore) -> Result) -> Result {
    let outcome = command(&store).await;
    outcome.and(store.close().await.map_err(Failure::from))
}
