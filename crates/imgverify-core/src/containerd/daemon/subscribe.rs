//! The stream of a running containerd's events.

use std::{
    ops::ControlFlow,
    pin::pin,
    time::{Duration, Instant},
};

use containerd_client::{
    events,
    services::v1::{SubscribeRequest, events_client::EventsClient, version_client::VersionClient},
    types::Envelope,
};
use imgverify_engine::{Result, run::error};
use prost::Message;
use tokio::time::timeout;
use tonic::Status;

use super::Daemon;
use crate::containerd::api::{Event, Step};

const FILTERS: [&str; 5] = [
    r#"topic~="^/snapshot/""#,
    r#"topic~="^/images/""#,
    r#"topic~="^/containers/""#,
    r#"topic=="/tasks/start""#,
    r#"topic=="/tasks/exit""#,
];
/// A daemon that hangs keeps its stream open, so it is asked for its version this often.
const PROBE: Duration = Duration::from_secs(30);

impl Daemon {
    /// Calls `hear` with each event of `namespaces`, or of all if none is given, and with nothing
    /// at least once in each `tick`. It goes on until `hear` breaks or the daemon is lost.
    pub(crate) fn subscribe(
        &self,
        namespaces: &[String],
        tick: Duration,
        mut hear: impl FnMut(Option<Event>) -> ControlFlow<()>,
    ) -> Result<()> {
        let lost = |reason: &str| error::daemon(self.address.clone(), "Events.Subscribe", reason);
        let refused = |status: Status| lost(status.message());
        let mut client = EventsClient::new(self.channel.clone());
        let filters = FILTERS.map(String::from).into();
        let mut call = pin!(client.subscribe(SubscribeRequest { filters }));
        // The reply begins only with the first event.
        let mut stream = None;
        let mut probed = Instant::now();
        loop {
            let next = async {
                let stream = match &mut stream {
                    Some(stream) => stream,
                    None => stream.insert(call.as_mut().await?.into_inner()),
                };
                stream.message().await
            };
            let mut event = None;
            if let Ok(message) = self.runtime.block_on(async { timeout(tick, next).await }) {
                let envelope: Envelope = message.map_err(refused)?.ok_or(lost("it has ended"))?;
                if namespaces.is_empty() || namespaces.contains(&envelope.namespace) {
                    event = decode(envelope);
                }
            }
            if hear(event).is_break() {
                return Ok(());
            }
            if probed.elapsed() >= PROBE {
                self.call("Version", VersionClient::new(self.channel.clone()).version(()))?;
                probed = Instant::now();
            }
        }
    }
}

fn decode(envelope: Envelope) -> Option<Event> {
    let bytes = &envelope.event?.value[..];
    let container = |id, step| Event::Container { id, step };
    Some(match envelope.topic.as_str() {
        "/snapshot/prepare" => {
            Event::SnapshotPrepared { key: events::SnapshotPrepare::decode(bytes).ok()?.key }
        }
        "/snapshot/commit" => {
            let events::SnapshotCommit { key, name, snapshotter } = Message::decode(bytes).ok()?;
            Event::SnapshotCommitted { key, name, snapshotter }
        }
        "/snapshot/remove" => {
            Event::SnapshotRemoved { key: events::SnapshotRemove::decode(bytes).ok()?.key }
        }
        "/images/create" | "/images/update" => Event::ImageNamed,
        "/images/delete" => Event::ImageDeleted,
        "/containers/create" => {
            container(events::ContainerCreate::decode(bytes).ok()?.id, Step::Created)
        }
        "/containers/delete" => {
            container(events::ContainerDelete::decode(bytes).ok()?.id, Step::Deleted)
        }
        "/tasks/start" => {
            container(events::TaskStart::decode(bytes).ok()?.container_id, Step::Started)
        }
        "/tasks/exit" => {
            let exit = events::TaskExit::decode(bytes).ok()?;
            // Any other process is an exec, such as a probe.
            if exit.id != exit.container_id {
                return None;
            }
            container(exit.container_id, Step::Exited(exit.exit_status))
        }
        _ => return None,
    })
}
