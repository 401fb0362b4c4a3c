package mem

// StoreFence orders earlier stores before later ones, as this processor does anyway.
func StoreFence() {}
