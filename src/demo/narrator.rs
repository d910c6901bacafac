//! Tells the story on standard output. Every figure is read from the running pipeline.

use std::sync::Arc;
use std::time::Duration;

use gpupipe_gpu::xid;
use gpupipe_pipeline::config::Listen;
use gpupipe_status::{Board, Fleet};
use gpupipe_terminal::{grouped, paragraph, print, table};
use parking_lot::Mutex;

use super::witness::Seen;

const POLL: Duration = Duration::from_millis(500);
/// Time to read one part before the next.
const PAUSE: Duration = Duration::from_secs(3);
const HOURS_IN_A_MONTH: f64 = 730.0;

#[derive(Clone)]
pub(super) struct Narrator {
    pub board: Board,
    pub admin: Listen,
    pub listen: Listen,
    pub nodes: u32,
}

async fn once<T>(mut happens: impl FnMut() -> Option<T>) -> T {
    loop {
        tokio::time::sleep(POLL).await;
        if let Some(found) = happens() {
            return found;
        }
    }
}

/// A closed pipe stops nothing: the page and the pushes go on.
fn say(text: &str) {
    print(&format!("\n{text}")).ok();
}

fn whole(number: f64) -> String {
    grouped(number.round() as u64)
}

fn percent(ratio: impl Into<Option<f64>>) -> String {
    format!("{:.0}%", 100.0 * ratio.into().unwrap_or_default())
}

impl Narrator {
    pub(super) async fn tell(self, seen: Arc<Mutex<Seen>>) {
        let Self { board, admin, listen, nodes } = self;
        let addresses =
            format!("  Status page   http://{admin}/\n  Metrics       http://{listen}/metrics\n\n");
        // After the lines that starting logs.
        tokio::time::sleep(POLL).await;
        say(&format!("{addresses}The story takes 40 seconds. Ctrl-C stops the demo.\n"));
        let is_whole = |fleet: &Fleet| fleet.gpus.len() >= 8 * nodes as usize;
        let fleet = once(|| Some(Fleet::of(&board)).filter(is_whole)).await;
        say(&summary(&fleet));

        tokio::time::sleep(PAUSE).await;
        say(&paragraph("1. Idle cards   ", &once(|| idle(&Fleet::of(&board))).await));
        tokio::time::sleep(PAUSE).await;
        say(&paragraph("2. Looks busy   ", &once(|| looks_busy(&Fleet::of(&board))).await));
        say(&paragraph("3. A flood      ", &once(|| flood(&seen.lock())).await));
        let (node, gpu) = once(|| seen.lock().fallen.clone()).await;
        let xid::Xid { meaning, action, .. } = xid::describe(xid::FELL_OFF_BUS);
        let text = format!(
            "On {node}, GPU {gpu}, {meaning}: {action}. In the middle of the flood, the alarm has \
             reached the exporters. Health signals have a reserve that no tenant can spend."
        );
        say(&paragraph("4. XID 79       ", &text));
        tokio::time::sleep(PAUSE).await;
        let fleet = Fleet::of(&board);
        say(&format!("{}\n{addresses}The fleet runs on until Ctrl-C.\n", summary(&fleet)));
    }
}

fn summary(Fleet { totals, tenants, gpus, .. }: &Fleet) -> String {
    let headings =
        ["tenant", ">GPUs held", ">\"utilisation\"", ">SMs active", ">idle", ">only look busy"];
    let rows = tenants.iter().map(|(name, own)| {
        let [held, idle, looks_busy] =
            [own.gpus, own.idle, own.looks_busy].map(|n| format!("{n:.1}"));
        [name.clone(), held, percent(own.kernel), percent(own.activity), idle, looks_busy]
    });
    let (gpus, kilowatts) = (grouped(gpus.len() as u64), totals.watts / 1e3);
    format!("Simulated fleet: {gpus} GPUs, {kilowatts:.1} kW, {} down\n\n", totals.down)
        + &table(headings, rows)
}

fn idle(fleet: &Fleet) -> Option<String> {
    let (name, own) = fleet.tenants.iter().max_by(|a, b| a.1.idle.total_cmp(&b.1.idle))?;
    let (currency, hourly) = (&fleet.currency, own.idle_cost_per_hour?);
    Some(format!(
        "The tenant {name} holds {:.1} GPUs, and {:.1} of them do nothing. At {currency}{:.2} a \
         GPU-hour, that is {currency}{} a month.",
        own.gpus,
        own.idle,
        hourly / own.idle,
        whole(hourly * HOURS_IN_A_MONTH)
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

fn flood(seen: &Seen) -> Option<String> {
    (seen.windows >= 2).then(|| {
        format!(
            "The tenant serving has put a session id in a label, and sends {} series of \
             llm_session_tokens. Its budget folds them into {}. Their sum is {} before the budget, \
             and {} after it.",
            whole(seen.offered.0),
            grouped(seen.flood.len() as u64),
            whole(seen.offered.1),
            whole(seen.flood.values().sum())
        )
    })
}
