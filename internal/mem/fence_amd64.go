package mem

// Stores are already ordered on this processor.
func storeFence() {}
