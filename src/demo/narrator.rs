//! Prints the demo's commentary on standard output. Every number in it is read from the running pipeline.

use std::sync::Arc;
use std::time::Duration;

use gpupipe_gpu::xid;
use gpupipe_pipeline::config::Listen;
use gpupipe_status::{Fleet, FleetState};
use gpupipe_terminal::{grouped, paragraph, print, table};
use parking_lot::Mutex;

use super::observations::{GpuLocation, Observations};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The time that the user gets to read one paragraph before the next is printed.
const PAUSE: Duration = Duration::from_secs(3);
const HOURS_IN_A_MONTH: f64 = 730.0;

#[derive(Clone)]
pub(super) struct Narrator {
    pub fleet_state: FleetState,
    pub admin: Listen,
    pub listen: Listen,
    pub nodes: u32,
}

/// Polls `happens` until it returns a value.
async fn wait_for<T>(mut happens: impl FnMut() -> Option<T>) -> T {
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        if let Some(found) = happens() {
            return found;
        }
    }
}

/// Prints a paragraph. A closed pipe is ignored, so that the status page and the pushes go on.
fn say(text: &str) {
    print(&format!("\n{text}")).ok();
}

fn rounded(number: f64) -> String {
    grouped(number.round() as u64)
}

fn percent(ratio: impl Into<Option<f64>>) -> String {
    format!("{:.0}%", 100.0 * ratio.into().unwrap_or_default())
}

impl Narrator {
    pub(super) async fn tell(self, observations: Arc<Mutex<Observations>>) {
        let Self { fleet_state, admin, listen, nodes } = self;
        let addresses =
            format!("  Status page   http://{admin}/\n  Metrics       http://{listen}/metrics\n\n");
        // This wait lets the start-up log lines come before the commentary.
        tokio::time::sleep(POLL_INTERVAL).await;
        say(&format!("{addresses}The story takes 40 seconds. Ctrl-C stops the demo.\n"));
        let has_every_gpu = |fleet: &Fleet| fleet.gpus.len() >= 8 * nodes as usize;
        let fleet = wait_for(|| Some(Fleet::of(&fleet_state)).filter(has_every_gpu)).await;
        say(&summary(&fleet));

        tokio::time::sleep(PAUSE).await;
        say(&paragraph("1. Idle cards   ", &wait_for(|| idle(&Fleet::of(&fleet_state))).await));
        tokio::time::sleep(PAUSE).await;
        say(&paragraph(
            "2. Looks busy   ",
            &wait_for(|| looks_busy(&Fleet::of(&fleet_state))).await,
        ));
        say(&paragraph("3. A flood      ", &wait_for(|| flood(&observations.lock())).await));
        let GpuLocation { node, index: gpu } =
            wait_for(|| observations.lock().failed_gpu.clone()).await;
        let xid::Xid { meaning, action, .. } = xid::describe(xid::FELL_OFF_BUS);
        let text = format!(
            "On {node}, GPU {gpu}, {meaning}: {action}. In the middle of the flood, the alarm has \
             reached the exporters. Health signals have a reserve that no tenant can spend."
        );
        say(&paragraph("4. XID 79       ", &text));
        tokio::time::sleep(PAUSE).await;
        let fleet = Fleet::of(&fleet_state);
        say(&format!("{}\n{addresses}The fleet runs on until Ctrl-C.\n", summary(&fleet)));
    }
}

fn summary(Fleet { totals, tenants, gpus, .. }: &Fleet) -> String {
    let headings =
        ["tenant", ">GPUs held", ">\"utilisation\"", ">SMs active", ">idle", ">only look busy"];
    let rows = tenants.iter().map(|(name, tenant)| {
        let [held, idle, looks_busy] =
            [tenant.gpus, tenant.idle, tenant.looks_busy].map(|n| format!("{n:.1}"));
        [name.clone(), held, percent(tenant.kernel), percent(tenant.activity), idle, looks_busy]
    });
    let gpus = grouped(gpus.len() as u64);
    let kilowatts = totals.watts / 1e3;
    format!("Simulated fleet: {gpus} GPUs, {kilowatts:.1} kW, {} down\n\n", totals.down)
        + &table(headings, rows)
}

fn idle(fleet: &Fleet) -> Option<String> {
    let (name, tenant) = fleet.tenants.iter().max_by(|a, b| a.1.idle.total_cmp(&b.1.idle))?;
    let currency = &fleet.currency;
    let hourly = tenant.idle_cost_per_hour?;
    Some(format!(
        "The tenant {name} holds {:.1} GPUs, and {:.1} of them do nothing. At {currency}{:.2} a \
         GPU-hour, that is {currency}{} a month.",
        tenant.gpus,
        tenant.idle,
        hourly / tenant.idle,
        rounded(hourly * HOURS_IN_A_MONTH)
    ))
}

fn looks_busy(fleet: &Fleet) -> Option<String> {
    let gpu = fleet.gpus.iter().find(|gpu| gpu.looks_busy())?;
    Some(format!(
        "On {}, GPU {}, a job of {} shows {} \"utilisation\", the figure of nvidia-smi, with {} of \
         the SMs active. In all, {:.1} GPUs only look busy.",
        gpu.node,
        gpu.index,
        gpu.tenants.first()?,
        percent(gpu.kernel),
        percent(gpu.activity),
        fleet.totals.looks_busy
    ))
}

fn flood(observations: &Observations) -> Option<String> {
    if observations.windows < 2 {
        return None;
    }
    Some(format!(
        "The tenant serving has put a session id in a label, and sends {} series of \
         llm_session_tokens. Its budget folds them into {}. Their sum is {} before the budget, \
         and {} after it.",
        rounded(observations.series_before_budget),
        grouped(observations.flood_after_budget.len() as u64),
        rounded(observations.sum_before_budget),
        rounded(observations.flood_after_budget.values().sum())
    ))
}
