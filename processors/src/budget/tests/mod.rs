mod folding;
mod limits;
mod streams;
