policy: annealed
start: 1.0 # shares follow size to a power that moves from start to end
end: 0.2
