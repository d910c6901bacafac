//! Each tenant's GPU-hours since the process started, and their cost.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::book::{Amounts, Item, raise};
use crate::{Board, board};

#[derive(Serialize)]
pub(crate) struct Tenants {
    configured: bool,
    simulated: bool,
    partial: bool,
    currency: String,
    pipelines: Vec<Pipeline>,
}

#[derive(Serialize)]
struct Pipeline {
    name: String,
    tenant_label: String,
    /// For how long it has counted.
    seconds: u32,
    totals: Usage,
    /// Time with no tenant is under the empty name.
    tenants: BTreeMap<String, Usage>,
}

#[derive(Default, Serialize)]
struct Usage {
    /// The next three together. Unknown time with no tenant is left out: it may have been free.
    allocated_hours: f64,
    busy_hours: f64,
    idle_hours: f64,
    unknown_hours: f64,
    unallocated_hours: f64,
    kernel_hours: Option<f64>,
    sm_hours: Option<f64>,
    kilowatt_hours: Option<f64>,
    /// Of the allocated hours, and of the idle and the unallocated ones.
    cost: Option<f64>,
    idle_cost: Option<f64>,
    unallocated_cost: Option<f64>,
    /// Hours on models that have no price, which the costs leave out.
    unpriced_hours: f64,
}

impl Usage {
    fn add(&mut self, amounts: &Amounts, has_tenant: bool, price: Option<f64>) {
        let hours = |item: Item| amounts[item as usize].map(|seconds| seconds / 3600.0);
        let [busy, idle, unknown, unallocated] =
            [Item::Busy, Item::Idle, Item::Unknown, Item::Unallocated]
                .map(|item| hours(item).unwrap_or_default());
        let allocated = busy + idle + if has_tenant { unknown } else { 0.0 };
        self.allocated_hours += allocated;
        self.busy_hours += busy;
        self.idle_hours += idle;
        self.unknown_hours += unknown;
        self.unallocated_hours += unallocated;
        raise(&mut self.kernel_hours, hours(Item::Kernel));
        raise(&mut self.sm_hours, hours(Item::Sm));
        raise(&mut self.kilowatt_hours, hours(Item::Joules).map(|watt_hours| watt_hours / 1e3));
        raise(&mut self.cost, price.map(|price| price * allocated));
        raise(&mut self.idle_cost, price.map(|price| price * idle));
        raise(&mut self.unallocated_cost, price.map(|price| price * unallocated));
        self.unpriced_hours += if price.is_none() { allocated + unallocated } else { 0.0 };
    }
}

pub(crate) fn of(board: &Board) -> Tenants {
    let (layout, now) = (board.layout(), board::now());
    let mut view = Tenants {
        configured: layout.has("gpu_accounting"),
        simulated: false,
        partial: board.contents(now).book_room.is_short(now),
        currency: layout.settings.currency.clone(),
        pipelines: Vec::new(),
    };
    for outline in &layout.pipelines {
        let contents = board.contents(now);
        let Some(book) = contents.books.get(&outline.name) else { continue };
        let (accounts, seconds) = (book.accounts.clone(), now.saturating_sub(book.opened));
        view.simulated |= book.is_simulated;
        drop(contents);
        let (mut totals, mut tenants) = (Usage::default(), BTreeMap::<_, Usage>::new());
        for ((tenant, model), (amounts, _)) in accounts {
            let price = layout.settings.price(&model);
            let has_tenant = !tenant.is_empty();
            totals.add(&amounts, has_tenant, price);
            tenants.entry(tenant).or_default().add(&amounts, has_tenant, price);
        }
        let (name, tenant_label) = (outline.name.clone(), outline.tenant_label().into());
        view.pipelines.push(Pipeline { name, tenant_label, seconds, totals, tenants });
    }
    view
}
